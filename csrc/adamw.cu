// Global-norm clipping and AdamW for any number of tensors, in two launches.
//
// A table in device memory lists the tensors, and cuts them into chunks that the blocks take in turn. The first
// kernel leaves one sum of squares per block. Each block of the second adds those up for itself, in a fixed order:
// cheaper than a third launch, and with no atomics. The gradients are scaled in registers and never written.
#include <type_traits>

#include "common.cuh"

namespace fusedformer {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;

// In fp16 the square of a gradient under 1e-4 or so is zero, and the update would divide by it.
template <class T>
using Moment = std::conditional_t<std::is_same_v<T, __half>, float, T>;

template <class T>
__device__ __forceinline__ T read(const Scheduled<T>& setting) {
  return setting.on_device ? *setting.on_device : setting.value;
}

// The weights of a moving average, and its bias correction after `step` steps.
struct Average {
  float of_old, of_new, correction;

  __device__ Average(double beta, float step) : of_old(beta), of_new(1 - beta) {
    correction = -expm1f(step * log1pf(-of_new));  // 1 - beta^step, without the cancellation of the first steps
  }

  __device__ float operator()(float old, float value) const { return of_old * old + of_new * value; }
};

template <class T, int N>
__device__ __forceinline__ Vector<float, N> load(const void* base, int64_t index) {
  const auto stored = *reinterpret_cast<const Vector<T, N>*>(static_cast<const T*>(base) + index);
  Vector<float, N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = float(stored.at[i]);
  return values;
}

template <class T, int N>
__device__ __forceinline__ void store(void* base, int64_t index, const Vector<float, N>& values) {
  Vector<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; i++) stored.at[i] = T(values.at[i]);
  *reinterpret_cast<Vector<T, N>*>(static_cast<T*>(base) + index) = stored;
}

// Calls `visit(tensor, begin, end)` for each chunk that this block takes.
template <class Visit>
__device__ __forceinline__ void for_each_chunk(const AdamWArgs& args, Visit visit) {
  int row = 0;
  for (int64_t chunk = blockIdx.x; chunk < args.chunks; chunk += gridDim.x) {
    // The last row that starts at or before the chunk, which passes over empty tensors.
    for (int after = args.tensors; after - row > 1;) {
      const int middle = (row + after) / 2;
      if (args.table[middle].first_chunk <= chunk) row = middle;
      else after = middle;
    }
    const AdamWTensor tensor = args.table[row];
    const int64_t begin = (chunk - tensor.first_chunk) * kAdamWChunk;
    visit(tensor, begin, begin + kAdamWChunk < tensor.size ? begin + kAdamWChunk : tensor.size);
  }
}

// Calls `visit(Vector<T, N>(), index)` for this thread's share of a chunk. N is 1 for a tail or a misaligned view.
template <class Visit>
__device__ __forceinline__ void for_each_vector(const AdamWTensor& tensor, int64_t begin, int64_t end, Visit visit) {
  const auto bits = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const uintptr_t values = bits(tensor.param) | bits(tensor.grad);
  const uintptr_t moments = bits(tensor.exp_avg) | bits(tensor.exp_avg_sq) | bits(tensor.max_exp_avg_sq);
  dispatch(tensor.dtype, [&]<class T>(T) {
    const int count = end - begin;
    const bool aligned = values % sizeof(Vector<T, kWidth>) + moments % sizeof(Vector<Moment<T>, kWidth>) == 0;
    const int in_vectors = aligned ? count / kWidth * kWidth : 0;
    for (int i = threadIdx.x * kWidth; i < in_vectors; i += kThreads * kWidth) visit(Vector<T, kWidth>(), begin + i);
    for (int i = in_vectors + threadIdx.x; i < count; i += kThreads) visit(Vector<T, 1>(), begin + i);
  });
}

__device__ __forceinline__ bool is_skipped(const AdamWArgs& args) { return args.found_inf && *args.found_inf != 0; }
__device__ __forceinline__ float unscale(const AdamWArgs& args) { return args.grad_scale ? 1 / *args.grad_scale : 1; }

// Advances the step counts, which the update then only reads, and sums the squares of the gradients.
__global__ void __launch_bounds__(kThreads) adamw_prepare_kernel(AdamWArgs args) {
  if (!is_skipped(args)) {
    for (int row = blockIdx.x * kThreads + threadIdx.x; row < args.tensors; row += gridDim.x * kThreads) {
      *args.table[row].step += 1;
    }
  }
  if (!args.partial_sums) return;

  const float factor = unscale(args);
  float squares = 0;
  for_each_chunk(args, [&](const AdamWTensor& tensor, int64_t begin, int64_t end) {
    float in_chunk = 0;  // summing in two levels keeps a huge model's norm exact
    for_each_vector(tensor, begin, end, [&]<class T, int N>(Vector<T, N>, int64_t index) {
      for (const float grad : load<T, N>(tensor.grad, index).at) in_chunk += (grad * factor) * (grad * factor);
    });
    squares += in_chunk;
  });
  squares = block_sum(squares);
  if (threadIdx.x == 0) args.partial_sums[blockIdx.x] = squares;
}

// What clip_grad_norm_ would multiply the gradients by. Like that, it lets NaN through.
__device__ __forceinline__ float clip_factor(const AdamWArgs& args) {
  if (!args.partial_sums) return 1;
  float squares = 0;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) squares += args.partial_sums[block];
  const float norm = sqrtf(block_sum(squares));
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.norm = norm;
  const float factor = args.max_norm / (norm + 1e-6f);
  return factor > 1 ? 1 : factor;
}

__global__ void __launch_bounds__(kThreads) adamw_update_kernel(AdamWArgs args) {
  const float factor = clip_factor(args) * unscale(args);
  if (is_skipped(args)) return;

  for_each_chunk(args, [&](const AdamWTensor& tensor, int64_t begin, int64_t end) {
    const AdamWSettings& settings = tensor.settings;
    const float lr = read(settings.lr);
    const float grad_factor = settings.maximize ? -factor : factor;
    const float decay = lr * settings.weight_decay;
    const Average first(read(settings.beta1), *tensor.step), second(read(settings.beta2), *tensor.step);
    const float step_size = lr / first.correction;
    const float root_correction = 1 / sqrtf(second.correction);

    for_each_vector(tensor, begin, end, [&]<class T, int N>(Vector<T, N>, int64_t index) {
      using M = Moment<T>;
      const auto grads = load<T, N>(tensor.grad, index);
      auto param = load<T, N>(tensor.param, index);
      auto mean = load<M, N>(tensor.exp_avg, index);
      auto square = load<M, N>(tensor.exp_avg_sq, index);
      auto largest = tensor.max_exp_avg_sq ? load<M, N>(tensor.max_exp_avg_sq, index) : Vector<float, N>{};
#pragma unroll
      for (int i = 0; i < N; i++) {
        const float grad = grads.at[i] * grad_factor;
        mean.at[i] = first(mean.at[i], grad);
        square.at[i] = second(square.at[i], grad * grad);
        largest.at[i] = largest.at[i] > square.at[i] ? largest.at[i] : square.at[i];
        const float denominator = sqrtf(largest.at[i]) * root_correction + settings.eps;
        param.at[i] -= decay * param.at[i] + step_size * mean.at[i] / denominator;
      }
      store<T>(tensor.param, index, param);
      store<M>(tensor.exp_avg, index, mean);
      store<M>(tensor.exp_avg_sq, index, square);
      if (tensor.max_exp_avg_sq) store<M>(tensor.max_exp_avg_sq, index, largest);
    });
  });
}

}  // namespace

void adamw(const AdamWArgs& args, int blocks, Stream stream) {
  launch("adamw_prepare", adamw_prepare_kernel, args.partial_sums ? blocks : 1, kThreads, 0, stream, args);
  launch("adamw_update", adamw_update_kernel, blocks, kThreads, 0, stream, args);
}

}  // namespace fusedformer
