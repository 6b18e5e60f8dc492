// What the kernels share: dtypes, vectors, reductions over a block and the online softmax.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <stdexcept>

#include "launchers.h"
#include "platform.cuh"

namespace fusedformer {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Calls `function` with a value of the type that `dtype` names.
#pragma nv_exec_check_disable
template <class Function>
__host__ __device__ __forceinline__ void dispatch(Dtype dtype, Function function) {
  switch (dtype) {
    case Dtype::kFloat16: return function(__half());
    case Dtype::kBfloat16: return function(__nv_bfloat16());
    case Dtype::kFloat32: return function(float());
  }
}

// N elements that move as one load or store.
template <class T, int N>
struct alignas(N * sizeof(T)) Vector {
  T at[N];
};

// Whole warps, enough to give each thread `per_thread` of the items.
inline int threads_for(int64_t items, int per_thread, int most) {
  const int64_t warps = (items + kWarp * per_thread - 1) / (kWarp * per_thread);
  return kWarp * std::clamp<int64_t>(warps, 1, most / kWarp);
}

inline unsigned grid_for(int64_t blocks) {
  if (blocks > std::numeric_limits<int>::max()) throw std::length_error("a launch cannot have 2^31 rows or more");
  return blocks;
}

template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
  return value;
}

// Every thread of the block calls this and gets the result. The order is fixed, so the bits repeat.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, T identity, Combine combine) {
  __shared__ T by_warp[kMaxThreads / kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_reduce(value, combine);
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarp ? by_warp[lane] : identity;
  __syncthreads();  // the next call writes by_warp again
  return warp_reduce(value, combine);
}

__device__ __forceinline__ float block_sum(float value) {
  return block_reduce(value, 0.0f, [](float a, float b) { return a + b; });
}

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * 1.4426950408889634f); }

// A running maximum, and the sum of exp(x - maximum). NaN passes fmaxf by, and lands in the sum.
struct OnlineSoftmax {
  float max = -kInfinity;
  float sum = 0;

  // Returns what it subtracted from the values.
  template <int N>
  __device__ __forceinline__ float add(const float (&values)[N]) {
    float new_max = max;
#pragma unroll
    for (int i = 0; i < N; i++) new_max = fmaxf(new_max, values[i]);
    const float shift = raise_to(new_max);
#pragma unroll
    for (int i = 0; i < N; i++) sum += fast_exp(values[i] - shift);
    return shift;
  }

  __device__ __forceinline__ void combine_across_block() {
    raise_to(block_reduce(max, -kInfinity, [](float a, float b) { return fmaxf(a, b); }));
    sum = block_sum(sum);
  }

 private:
  // Returns what to subtract before exp. While every value is -inf that is 0, since -inf - -inf is NaN.
  __device__ __forceinline__ float raise_to(float new_max) {
    const float shift = new_max == -kInfinity ? 0 : new_max;
    sum *= fast_exp(max - shift);
    max = new_max;
    return shift;
  }
};

}  // namespace fusedformer
