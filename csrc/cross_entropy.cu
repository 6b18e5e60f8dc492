// Softmax cross-entropy and its gradient. One block takes one row, in two passes.
//
// The loss is -sum(wanted * log_softmax), where `wanted` is the smoothing's share of each class's weight, plus a
// peak at the label. So the gradient is sum(wanted) * softmax - wanted. A z-loss adds a multiple of the
// square of the logsumexp, whose gradient is a multiple of the softmax too.
//
// The first pass leaves the row in shared memory for the second, so the kernel moves the least that it can: one read
// and one write. Of a row too long for that, only the excess is read twice. A thread meets the same columns in both
// passes, so the cache needs no barrier and the gradient may overwrite the logits.
#include <cstring>
#include <type_traits>

#include "common.cuh"

namespace fusedformer {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kLoadsInFlight = 3;  // 4 spill on sm_100 and sm_120, where 1,024 threads have 64 registers each
constexpr int kStaticSharedBytes = 1024;  // more than the reductions take

// A vector travels as whole words: given 16-bit elements, the compiler gives each a register and packs them again.
using Packed = Vector<uint32_t, kVectorBytes / 4>;

template <class T>
__device__ __forceinline__ auto unpack(const Packed& words) {
  constexpr int N = kVectorBytes / sizeof(T);
  Vector<T, N> elements;
  memcpy(static_cast<void*>(&elements), &words, kVectorBytes);
  Vector<float, N> values;
#pragma unroll
  for (int i = 0; i < N; i++) {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {  // the top half of a float
      values.at[i] = __uint_as_float(i % 2 ? words.at[i / 2] & 0xffff0000 : words.at[i / 2] << 16);
    } else {
      values.at[i] = float(elements.at[i]);
    }
  }
  return values;
}

// A row as 16-byte vectors, with the few columns before the first and after the last taken singly.
template <class T>
struct Row {
  static constexpr int kWidth = kVectorBytes / sizeof(T);

  const T* data;
  int head, vectors, edges;

  __device__ Row(const T* start, int classes) : data(start) {
    head = -reinterpret_cast<uintptr_t>(start) % kVectorBytes / sizeof(T);
    head = head < classes ? head : classes;
    vectors = (classes - head) / kWidth;
    edges = classes - vectors * kWidth;
  }

  __device__ int column_of(int vector) const { return head + vector * kWidth; }
  __device__ Packed load(int vector) const { return reinterpret_cast<const Packed*>(data + head)[vector]; }

  // Calls `visit(column, values)` for this thread's share of the row, in fp32. `fetch(vector)` gives a vector, and
  // `keep(vector, packed)` may store it.
  template <class Fetch, class Keep, class Visit>
  __device__ __forceinline__ void for_each(Fetch fetch, Keep keep, Visit visit) const {
    const int thread = threadIdx.x, threads = blockDim.x;
    for (int first = thread; first < vectors; first += kLoadsInFlight * threads) {
      Packed batch[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; i++) {
        if (first + i * threads < vectors) batch[i] = fetch(first + i * threads);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; i++) {
        if (const int vector = first + i * threads; vector < vectors) {
          keep(vector, batch[i]);
          visit(column_of(vector), unpack<T>(batch[i]));
        }
      }
    }
    if (thread < edges) {
      const int column = thread < head ? thread : thread + vectors * kWidth;
      visit(column, Vector<float, 1>{float(data[column])});
    }
  }
};

// A logit as the softmax sees it, and the derivative of that.
struct Transformed {
  float value, slope;
};

template <bool kTransforms>
__device__ __forceinline__ Transformed transform(float logit, const CrossEntropyArgs& args) {
  if (!kTransforms) return {logit, 1};
  // Rounded here: fused into the subtraction of the maximum, a huge logit's rounding error would overflow exp.
  if (args.softcap == 0) return {__fmul_rn(logit, args.logit_scale), args.logit_scale};
  const float squashed = tanhf(logit * (args.logit_scale / args.softcap));
  return {args.softcap * squashed, args.logit_scale * (1 - squashed * squashed)};
}

// kWeightedSpread: both smoothing and class weights, so each column needs its weight.
// kTransforms: the logits are scaled or soft-capped.
template <class T, bool kWeightedSpread, bool kTransforms>
__global__ void __launch_bounds__(kMaxThreads) cross_entropy_kernel(CrossEntropyArgs args, int cached_vectors) {
  const int64_t offset = blockIdx.x * args.row_stride;
  const Row<T> row(static_cast<const T*>(args.logits) + offset, args.classes);
  T* grad = args.grad ? static_cast<T*>(args.grad) + offset : nullptr;
  Packed* cache = reinterpret_cast<Packed*>(dynamic_shared_memory());
  const auto weight_of = [&](int column) { return kWeightedSpread ? args.class_weight[column] : 1.0f; };

  // Stores `gradient(column, logit)` across the row.
  const auto write_gradient = [&](auto fetch, auto gradient) {
    row.for_each(fetch, [](int, const Packed&) {}, [&]<int N>(int column, const Vector<float, N>& logits) {
      Vector<T, N> values;
#pragma unroll
      for (int i = 0; i < N; i++) values.at[i] = T(gradient(column + i, logits.at[i]));
      *reinterpret_cast<Vector<T, N>*>(grad + column) = values;
    });
  };

  const int64_t target = args.target[blockIdx.x];
  if (target == args.ignore_index || target < 0 || target >= args.classes) {
    const float value = target == args.ignore_index ? 0 : kNan;
    if (threadIdx.x == 0) args.losses[blockIdx.x] = value;
    if (grad) write_gradient([](int) { return Packed{}; }, [&](int, float) { return value; });
    return;
  }
  const int label = target;
  const float raw_label_logit = float(row.data[label]);
  const float label_logit = transform<kTransforms>(raw_label_logit, args).value;

  // The logits are summed relative to the label's, so that a large common offset costs no precision.
  const float pivot = fabsf(label_logit) < kInfinity ? label_logit : 0;
  OnlineSoftmax softmax;
  float logit_sum = 0, weight_sum = 0;
  const auto load = [&](int vector) { return row.load(vector); };
  const auto keep = [&](int vector, const Packed& packed) {
    if (vector < cached_vectors) cache[vector] = packed;
  };
  row.for_each(load, keep, [&]<int N>(int column, const Vector<float, N>& values) {
    float logits[N];
#pragma unroll
    for (int i = 0; i < N; i++) logits[i] = transform<kTransforms>(values.at[i], args).value;
    const float shift = softmax.add(logits);  // it has subtracted this from each logit already
    float weights = 0;
#pragma unroll
    for (int i = 0; i < N; i++) {
      logit_sum += weight_of(column + i) * (logits[i] - shift);
      weights += weight_of(column + i);
    }
    logit_sum += weights * (shift - pivot);
    weight_sum += weights;
  });
  softmax.combine_across_block();

  const float log_sum = logf(softmax.sum), logsumexp = softmax.max + log_sum;
  const float label_weight = args.class_weight ? args.class_weight[label] : 1;
  const float peak = (1 - args.smoothing) * label_weight;
  const float spread = args.smoothing / args.classes;
  const float spread_mass = kWeightedSpread ? spread * block_sum(weight_sum) : args.smoothing;
  const float z_term = args.z_loss * label_weight * logsumexp;
  float loss = peak * (softmax.max - label_logit + log_sum) + z_term * logsumexp;
  if (args.smoothing > 0) loss += spread_mass * (softmax.max - pivot + log_sum) - spread * block_sum(logit_sum);
  if (threadIdx.x == 0) args.losses[blockIdx.x] = loss;
  if (!grad) return;

  const float upstream = args.upstream ? args.upstream[blockIdx.x] : 1;
  const float softmax_factor = upstream * (peak + spread_mass + 2 * z_term) / softmax.sum;
  const auto gradient = [&](float raw_logit, float wanted) {
    const auto [logit, slope] = transform<kTransforms>(raw_logit, args);
    return (softmax_factor * fast_exp(logit - softmax.max) - upstream * wanted) * slope;
  };
  write_gradient([&](int vector) { return vector < cached_vectors ? cache[vector] : row.load(vector); },
                 [&](int column, float logit) { return gradient(logit, spread * weight_of(column)); });
  // The label's column is written again, which is cheaper than asking every column whether it is the label.
  __syncthreads();
  if (threadIdx.x == 0) grad[label] = T(gradient(raw_label_logit, spread * weight_of(label) + peak));
}

template <class T>
auto kernel_for(const CrossEntropyArgs& args) {
  const bool transforms = args.logit_scale != 1 || args.softcap != 0;
  if (args.class_weight && args.smoothing > 0) {
    return transforms ? cross_entropy_kernel<T, true, true> : cross_entropy_kernel<T, true, false>;
  }
  return transforms ? cross_entropy_kernel<T, false, true> : cross_entropy_kernel<T, false, false>;
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, int shared_memory, Stream stream) {
  if (args.rows == 0) return;
  dispatch(args.dtype, [&]<class T>(T) {
    const auto kernel = kernel_for<T>(args);
    const int vectors = args.classes / Row<T>::kWidth;
    const int capacity = (shared_memory - kStaticSharedBytes) / kVectorBytes;
    const int cached = args.grad ? std::min(vectors, capacity) : 0;
    // Two blocks on an SM overlap one's reads with the other's writes. Where one fits, it needs every thread.
    const int threads = threads_for(vectors, kLoadsInFlight, 2 * cached > capacity ? kMaxThreads : kMaxThreads / 2);
    allow_shared_memory("cross_entropy", kernel, capacity * kVectorBytes);
    launch("cross_entropy", kernel, grid_for(args.rows), threads, cached * kVectorBytes, stream, args, cached);
  });
}

}  // namespace fusedformer
