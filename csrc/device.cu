// Whether the driver and the GPU can run what was built.
#include "platform.cuh"

namespace fusedformer {
namespace {

__global__ void probe_kernel() {}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

std::string device_problem() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "there is no NVIDIA driver";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "it needs a driver for CUDA " + version_text(CUDART_VERSION) + ", and this one is for " +
           version_text(driver);
  }
  // Fails if the build has no code for this GPU. Unlike a launch, it leaves no trace in a graph being captured.
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_kernel);
  cudaGetLastError();
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace fusedformer
