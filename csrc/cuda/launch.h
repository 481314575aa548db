// The host's side of a launch: the card's limits, the stream, and checked runtime calls.
#pragma once

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

#include "cuda/pipeline.h"
#include "kernels.h"

namespace s4ext::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// Sizes other than row counts are 32-bit in the kernels, with room for a tile's overhang.
inline int narrow(int64_t size) {
  if (size > std::numeric_limits<int>::max() - 4096) {
    throw std::invalid_argument("the size " + std::to_string(size) + " is too large for CUDA");
  }
  return static_cast<int>(size);
}

// One operator call on the current device.
class Launcher {
 public:
  Launcher(DType dtype, Context& context) : dtype_(dtype), context_(context) {
    if (dtype == DType::fp32) throw std::invalid_argument("the CUDA kernels do not take float32");
    check(cudaGetDevice(&device_), "find the current device");
    if (attribute(cudaDevAttrComputeCapabilityMajor) < 8) {
      throw std::runtime_error("the CUDA kernels need compute capability 8.0 or later");
    }
    multiprocessors_ = attribute(cudaDevAttrMultiProcessorCount);
    shared_limit_ = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  }

  // Whether so many blocks occupy at least half of the card.
  bool keeps_busy(int64_t blocks) const { return 2 * blocks >= multiprocessors_; }

  int shared_limit() const { return shared_limit_; }

  // The pipeline stages that fit beside `fixed_bytes`; fewer than kMinStages are of no use.
  int stages_beside(int64_t fixed_bytes, int stage_bytes) const {
    return std::clamp<int64_t>((shared_limit_ - fixed_bytes) / stage_bytes, 0, kMaxStages);
  }

  template <class Value = Element>
  Value* allocate(int64_t count) const {
    return static_cast<Value*>(context_.allocate(count * sizeof(Value)));
  }

  // Calls `body` with Bf16{} or Fp16{}.
  template <class Body>
  auto with_type(Body body) const {
    return dtype_ == DType::bf16 ? body(Bf16{}) : body(Fp16{});
  }

  template <class Params>
  void launch(void (*kernel)(Params), int64_t blocks, int threads, int shared_bytes,
              const Params& params) const {
    // The opt-in belongs to one kernel on one device. Always asking for the card's limit keeps
    // host threads from lowering it under each other.
    if (shared_bytes > kSharedWithoutOptIn) {
      check(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit_),
          "raise a kernel's shared memory");
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(narrow(blocks));
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(context_.stream());
    check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
  }

 private:
  static constexpr int kSharedWithoutOptIn = 48 * 1024;

  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device_), "query the device");
    return value;
  }

  DType dtype_;
  Context& context_;
  int device_ = 0, multiprocessors_ = 0, shared_limit_ = 0;
};

}  // namespace s4ext::cuda
