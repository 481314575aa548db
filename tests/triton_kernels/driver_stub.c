// As much of libcuda as Triton's launcher calls. A launch goes to `on_launch` and no further.
#include <cuda.h>

void (*on_launch)(unsigned programs, unsigned threads, unsigned shared, void* stream,
                  void** params);

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** params,
                          void** extra) {
  on_launch(config->gridDimX * config->gridDimY * config->gridDimZ, config->blockDimX,
            config->sharedMemBytes, config->hStream, params);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)data = pointer;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 99 * 1024 : 1;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction kernel) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)1;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  *kernel = (CUfunction)1;
  return CUDA_SUCCESS;
}
