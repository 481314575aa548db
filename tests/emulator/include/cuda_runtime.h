// The part of the CUDA runtime that the launchers use, with its limits enforced.
#pragma once

#include <cstddef>
#include <functional>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorIllegalAddress = 700
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};

using cudaStream_t = struct CUstream_st*;

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace simt {
// The one stream that launches may use.
cudaStream_t stream();
cudaError_t opt_in(const void* kernel, int shared_bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& call);
}  // namespace simt

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute, int value) {
  return simt::opt_in(reinterpret_cast<const void*>(kernel), value);
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096, "a kernel's parameters are limited to 4 KB");
  return simt::launch(*config, reinterpret_cast<const void*>(kernel), [&] { kernel(params); });
}
