// The CUDA syntax that g++ cannot read. The tests define these names again, to run the kernels on a CPU.
#pragma once
#ifndef FUSEDFORMER_EMULATED

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "launchers.h"

namespace fusedformer {

__device__ inline uint4* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

// One instruction. `exp2f` takes three more, to give denormal results that no softmax needs.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline void check(cudaError_t error, const char* kernel) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string(kernel) + ": " + cudaGetErrorString(error));
}

// Lets `kernel` have more than the default 48 KB on the current GPU.
template <class... Args>
void allow_shared_memory(const char* name, void (*kernel)(Args...), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), name);
}

template <class... Args>
void launch(const char* name, void (*kernel)(Args...), unsigned blocks, int threads, int shared_bytes, Stream stream,
            Args... args) {
  kernel<<<blocks, threads, shared_bytes, reinterpret_cast<cudaStream_t>(stream)>>>(args...);
  check(cudaGetLastError(), name);
}

}  // namespace fusedformer

#endif
