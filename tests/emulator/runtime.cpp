#include <cuda_runtime.h>
#include <dlfcn.h>

#include "settings.h"

namespace simt {
namespace {

constexpr size_t kSharedWithoutOptIn = 48 * 1024;
constexpr unsigned kMaxBlocks = 0x7fffffff, kMaxThreads = 1024;

std::map<std::pair<int, const void*>, size_t> opt_ins;  // by device and kernel

// Python finds the name in the library's symbol table.
int64_t offset_in_library(const void* function) {
  Dl_info library{};
  dladdr(function, &library);
  return static_cast<const char*>(function) - static_cast<const char*>(library.dli_fbase);
}

}  // namespace

Context context;

cudaStream_t stream() { return reinterpret_cast<cudaStream_t>(&opt_ins); }

cudaError_t opt_in(const void* kernel, int shared_bytes) {
  if (shared_bytes < 0 || shared_bytes > settings.card.shared_limit) return cudaErrorInvalidValue;
  opt_ins[{settings.device, kernel}] = shared_bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& call) {
  if (context.poisoned) return cudaErrorIllegalAddress;
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || blocks > kMaxBlocks || threads == 0 || threads > kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  const auto opted = opt_ins.find({settings.device, kernel});
  const size_t limit = opted == opt_ins.end() ? kSharedWithoutOptIn : opted->second;
  if (config.dynamicSmemBytes > limit || config.stream != stream()) return cudaErrorInvalidValue;
  const int64_t offset = offset_in_library(kernel);
  ++context.launches[offset];
  context.running = context.bugs[offset];
  // A launch only queues the kernel, so it is a later call that reports the address.
  context.poisoned = context.running == Bug::illegal_address;
  if (context.poisoned) return cudaSuccess;
  run_grid(blocks, threads, config.dynamicSmemBytes, call);
  if (settings.recording) record().kernel = offset;
  return cudaSuccess;
}

}  // namespace simt

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorIllegalAddress) return "an illegal memory access was encountered";
  return status == cudaErrorInvalidValue ? "invalid argument" : "invalid configuration argument";
}

cudaError_t cudaGetDevice(int* device) {
  *device = simt::settings.device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device != simt::settings.device) return cudaErrorInvalidValue;
  const simt::Card& card = simt::settings.card;
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? card.capability
           : attribute == cudaDevAttrMultiProcessorCount  ? card.multiprocessors
                                                          : card.shared_limit;
  return cudaSuccess;
}
