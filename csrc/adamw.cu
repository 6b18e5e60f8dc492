// Global-norm clipping and AdamW for any number of tensors, in two launches.
//
// A table in device memory lists the tensors, and cuts them into chunks that the blocks take in turn. The first
// kernel leaves one sum of squares per block. Each block of the second adds those up for itself, in a fixed order:
// cheaper than a third launch, and with no atomics. The gradients are scaled in registers and never written.
#include "common.cuh"

namespace fusedformer {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;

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
  const uintptr_t addresses = bits(tensor.param) | bits(tensor.grad) | bits(tensor.exp_avg) |
                              bits(tensor.exp_avg_sq) | bits(tensor.max_exp_avg_sq);
  dispatch(tensor.dtype, [&]<class T>(T) {
    const int count = end - begin;
    const int in_vectors = addresses % sizeof(Vector<T, kWidth>) ? 0 : count / kWidth * kWidth;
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
    const float lr = settings.device_lr ? *settings.device_lr : settings.lr;
    const float grad_factor = settings.maximize ? -factor : factor;
    const float decay = lr * settings.weight_decay;
    // The bias corrections, 1 - beta^step, without the cancellation of the first steps.
    const float step_size = lr / -expm1f(*tensor.step * settings.log_beta1);
    const float root_correction = 1 / sqrtf(-expm1f(*tensor.step * settings.log_beta2));

    for_each_vector(tensor, begin, end, [&]<class T, int N>(Vector<T, N>, int64_t index) {
      const auto grads = load<T, N>(tensor.grad, index);
      auto param = load<T, N>(tensor.param, index);
      auto mean = load<T, N>(tensor.exp_avg, index);
      auto square = load<T, N>(tensor.exp_avg_sq, index);
      auto largest = tensor.max_exp_avg_sq ? load<T, N>(tensor.max_exp_avg_sq, index) : Vector<float, N>{};
#pragma unroll
      for (int i = 0; i < N; i++) {
        const float grad = grads.at[i] * grad_factor;
        mean.at[i] = settings.beta1 * mean.at[i] + settings.one_minus_beta1 * grad;
        square.at[i] = settings.beta2 * square.at[i] + settings.one_minus_beta2 * grad * grad;
        largest.at[i] = largest.at[i] > square.at[i] ? largest.at[i] : square.at[i];
        const float denominator = sqrtf(largest.at[i]) * root_correction + settings.eps;
        param.at[i] -= decay * param.at[i] + step_size * mean.at[i] / denominator;
      }
      store<T>(tensor.param, index, param);
      store<T>(tensor.exp_avg, index, mean);
      store<T>(tensor.exp_avg_sq, index, square);
      if (tensor.max_exp_avg_sq) store<T>(tensor.max_exp_avg_sq, index, largest);
    });
  });
}

}  // namespace

void adamw(const AdamWArgs& args, int blocks, Stream stream) {
  launch("adamw_prepare", adamw_prepare_kernel, args.partial_sums ? blocks : 1, kThreads, 0, stream, args);
  launch("adamw_update", adamw_update_kernel, blocks, kThreads, 0, stream, args);
}

}  // namespace fusedformer
