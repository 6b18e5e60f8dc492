// Softmax cross-entropy and its gradient. One block takes one row, in two passes.
//
// The loss is -sum(wanted * log_softmax), where `wanted` is the smoothing's share of each class's weight, plus a
// peak at the label. So the gradient is sum(wanted) * softmax - wanted.
//
// The first pass leaves the row in shared memory for the second, so the kernel moves the least that it can: one read
// and one write. Of a row too long for that, only the excess is read twice. A thread meets the same columns in both
// passes, so the cache needs no barrier and the gradient may overwrite the logits.
#include "common.cuh"

namespace fusedformer {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kLoadsInFlight = 3;  // 4 spill on sm_100 and sm_120, where 1,024 threads have 64 registers each
constexpr int kStaticSharedBytes = 1024;  // more than the reductions take

// A row as 16-byte vectors, with the few columns before the first and after the last taken singly.
template <class T>
struct Row {
  static constexpr int kWidth = kVectorBytes / sizeof(T);
  using Packed = Vector<T, kWidth>;

  const T* data;
  int head, vectors, edges;

  __device__ Row(const T* start, int classes) : data(start) {
    head = -reinterpret_cast<uintptr_t>(start) % kVectorBytes / sizeof(T);
    head = head < classes ? head : classes;
    vectors = (classes - head) / kWidth;
    edges = classes - vectors * kWidth;
  }

  __device__ int column_of(int vector) const { return head + vector * kWidth; }
  __device__ Packed load(int vector) const { return *reinterpret_cast<const Packed*>(data + column_of(vector)); }

  // Calls `visit(column, values)` for this thread's share of the row. `fetch(vector)` gives a vector's values.
  template <class Fetch, class Visit>
  __device__ __forceinline__ void for_each(Fetch fetch, Visit visit) const {
    const int thread = threadIdx.x, threads = blockDim.x;
    for (int first = thread; first < vectors; first += kLoadsInFlight * threads) {
      Packed batch[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; i++) {
        if (first + i * threads < vectors) batch[i] = fetch(first + i * threads);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; i++) {
        if (first + i * threads < vectors) visit(column_of(first + i * threads), batch[i]);
      }
    }
    if (thread < edges) {
      const int column = thread < head ? thread : thread + vectors * kWidth;
      visit(column, Vector<T, 1>{data[column]});
    }
  }
};

// kWeightedSpread: both smoothing and class weights, so each column needs its weight.
template <class T, bool kWeightedSpread>
__global__ void __launch_bounds__(kMaxThreads) cross_entropy_kernel(CrossEntropyArgs args, int cached_vectors) {
  using Packed = typename Row<T>::Packed;
  const int64_t offset = blockIdx.x * args.row_stride;
  const Row<T> row(static_cast<const T*>(args.logits) + offset, args.classes);
  Packed* cache = reinterpret_cast<Packed*>(dynamic_shared_memory());
  const auto weight_of = [&](int column) { return kWeightedSpread ? args.class_weight[column] : 1.0f; };

  // Stores `gradient(column, logit)` across the row.
  const auto write_gradient = [&](auto fetch, auto gradient) {
    if (!args.grad) return;
    T* grad = static_cast<T*>(args.grad) + offset;
    row.for_each(fetch, [&]<int N>(int column, Vector<T, N> values) {
#pragma unroll
      for (int i = 0; i < N; i++) values.at[i] = T(gradient(column + i, float(values.at[i])));
      *reinterpret_cast<Vector<T, N>*>(grad + column) = values;
    });
  };

  const int64_t target = args.target[blockIdx.x];
  if (target == args.ignore_index || target < 0 || target >= args.classes) {
    const float value = target == args.ignore_index ? 0 : kNan;
    if (threadIdx.x == 0) args.losses[blockIdx.x] = value;
    return write_gradient([](int) { return Packed{}; }, [&](int, float) { return value; });
  }
  const int label = target;
  const float label_logit = float(row.data[label]);

  // The logits are summed relative to the label's, so that a large common offset costs no precision.
  const float pivot = fabsf(label_logit) < kInfinity ? label_logit : 0;
  OnlineSoftmax softmax;
  float logit_sum = 0, weight_sum = 0;
  const auto load = [&](int vector) { return row.load(vector); };
  row.for_each(load, [&]<int N>(int column, Vector<T, N> values) {
    if constexpr (N > 1) {
      const unsigned vector = unsigned(column - row.head) / N;
      if (vector < unsigned(cached_vectors)) cache[vector] = values;
    }
    float logits[N];
#pragma unroll
    for (int i = 0; i < N; i++) {
      logits[i] = float(values.at[i]);
      logit_sum += weight_of(column + i) * (logits[i] - pivot);
      if (kWeightedSpread) weight_sum += weight_of(column + i);
    }
    softmax.add(logits);
  });
  softmax.combine_across_block();

  const float log_sum = logf(softmax.sum);
  const float peak = (1 - args.smoothing) * (args.class_weight ? args.class_weight[label] : 1);
  const float spread = args.smoothing / args.classes;
  const float spread_mass = kWeightedSpread ? spread * block_sum(weight_sum) : args.smoothing;
  float loss = peak * (softmax.max - label_logit + log_sum);
  if (args.smoothing > 0) loss += spread_mass * (softmax.max - pivot + log_sum) - spread * block_sum(logit_sum);
  if (threadIdx.x == 0) args.losses[blockIdx.x] = loss;

  const float upstream = args.grad ? args.upstream[blockIdx.x] : 0;
  const float softmax_factor = upstream * (peak + spread_mass) / softmax.sum;
  write_gradient([&](int vector) { return vector < cached_vectors ? cache[vector] : row.load(vector); },
                 [&](int column, float logit) {
                   const float wanted = spread * weight_of(column) + (column == label ? peak : 0);
                   return softmax_factor * fast_exp(logit - softmax.max) - upstream * wanted;
                 });
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, int shared_memory, Stream stream) {
  if (args.rows == 0) return;
  dispatch(args.dtype, [&]<class T>(T) {
    const bool weighted_spread = args.class_weight && args.smoothing > 0;
    const auto kernel = weighted_spread ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>;
    const int vectors = args.classes / Row<T>::kWidth;
    const int capacity = (shared_memory - kStaticSharedBytes) / kVectorBytes;
    const int cached = args.grad ? std::min(vectors, capacity) : 0;
    // Two blocks on a processor overlap one's reads with the other's writes. Where one fits, it needs every thread.
    const int threads = threads_for(vectors, kLoadsInFlight, 2 * cached > capacity ? kMaxThreads : kMaxThreads / 2);
    allow_shared_memory("cross_entropy", kernel, capacity * kVectorBytes);
    launch("cross_entropy", kernel, grid_for(args.rows), threads, cached * kVectorBytes, stream, args, cached);
  });
}

}  // namespace fusedformer
