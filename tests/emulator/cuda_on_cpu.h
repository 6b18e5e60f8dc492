// Stands in for csrc/platform.cuh, so that g++ compiles the kernels unchanged and a CPU runs them.
//
// Each thread of a block is a fiber that runs until it meets a barrier. Blocks run one at a time.
#pragma once
#define FUSEDFORMER_EMULATED

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

#include "launchers.h"

#define __global__ static
#define __shared__ static
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

// The emulator's own bookkeeping is shared by all fibers, and is no race in a kernel.
#define UNWATCHED __attribute__((no_sanitize("thread")))

using __half = c10::Half;
using __nv_bfloat16 = c10::BFloat16;

struct Axis {
  unsigned x;
};
extern Axis threadIdx, blockIdx, blockDim, gridDim;

inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __fmul_rn(float left, float right) { return left * right; }

void __syncthreads();

namespace emulator {

void meet_warp();
unsigned warp_meetings();
void* shared_memory();
void allow_shared_memory(const void* kernel, int bytes);
void launch(const char* name, const void* kernel, unsigned blocks, int threads, int shared_bytes,
            fusedformer::Stream stream, const std::function<void()>& body);

}  // namespace emulator

// As on a GPU, a shuffle orders no other memory access.
template <class T>
UNWATCHED T __shfl_xor_sync(unsigned, T value, int lanes) {
  static T offered[2][1024];  // two sets, because a lane may reach the next shuffle before another has read this one
  T* set = offered[emulator::warp_meetings() % 2];
  set[threadIdx.x] = value;
  emulator::meet_warp();
  return set[threadIdx.x ^ lanes];
}

namespace fusedformer {

inline void* dynamic_shared_memory() { return emulator::shared_memory(); }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class... Args>
void allow_shared_memory(const char*, void (*kernel)(Args...), int bytes) {
  emulator::allow_shared_memory(reinterpret_cast<void*>(kernel), bytes);
}

template <class... Args>
void launch(const char* name, void (*kernel)(Args...), unsigned blocks, int threads, int shared_bytes, Stream stream,
            Args... args) {
  emulator::launch(name, reinterpret_cast<void*>(kernel), blocks, threads, shared_bytes, stream,
                   [&] { kernel(args...); });
}

}  // namespace fusedformer
