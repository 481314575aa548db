#include "bindings/devices.h"

#include <dlfcn.h>
#include <torch/csrc/stable/library.h>

#include "bindings/arguments.h"
#include "cpu/dispatch.h"

namespace s4ext::bindings {
namespace {

#ifdef S4EXT_WITH_CUDA
constexpr bool kBuiltWithCuda = true;

// Linking this symbol would keep the library from loading under a CPU-only torch.
void* current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream = [] {
    void* torch_cuda = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(
        torch_cuda ? dlsym(torch_cuda, "aoti_torch_get_current_cuda_stream") : nullptr);
  }();
  require(get_stream != nullptr, "this torch was not built for NVIDIA GPUs");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return stream;
}

Target cuda_target(const Tensor& x) {
  return {cuda::kernels(), current_stream(x.get_device_index())};
}
#else
constexpr bool kBuiltWithCuda = false;

Target cuda_target(const Tensor&) {
  throw std::invalid_argument("s4ext was built without CUDA: put nvcc on PATH and reinstall it");
}
#endif

bool built_with_cuda() { return kBuiltWithCuda; }

}  // namespace

Target target_for(const Tensor& x, DType dtype) {
  if (x.is_cuda()) {
    require(dtype != DType::fp32, "the CUDA kernels take bfloat16 and float16, not float32");
    return cuda_target(x);
  }
  require(dtype != DType::fp16, "the CPU kernels take bfloat16 and float32, not float16");
  const cpu::TypedKernels& typed = cpu::active_instruction_set().for_type(dtype);
  return {typed.kernels, nullptr, typed.panel_pair};
}

STABLE_TORCH_LIBRARY_FRAGMENT(s4ext, library) { library.def("built_with_cuda() -> bool"); }

STABLE_TORCH_LIBRARY_IMPL(s4ext, CompositeExplicitAutograd, library) {
  library.impl("built_with_cuda", TORCH_BOX(&built_with_cuda));
}

}  // namespace s4ext::bindings
