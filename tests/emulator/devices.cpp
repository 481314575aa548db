// Serves CPU tensors of bf16 and fp16 with the CUDA kernels, as if they were device memory.
#include "bindings/devices.h"

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>

namespace s4ext::bindings {
namespace {

// Hands out scratch full of NaN, so that reading what no kernel wrote shows.
class PoisoningContext final : public Context {
 public:
  explicit PoisoningContext(Context& inner) : inner_(inner) {}
  void* allocate(size_t bytes) override { return std::memset(inner_.allocate(bytes), 0xff, bytes); }
  void* stream() const override { return inner_.stream(); }
  int threads() const override { return inner_.threads(); }
  void run_workers(int workers, const std::function<void(int)>& work) const override {
    inner_.run_workers(workers, work);
  }

 private:
  Context& inner_;
};

template <auto Operator, class Args>
void with_poison(const Args& args, Context& context) {
  PoisoningContext poisoning(context);
  (cuda::kernels().*Operator)(args, poisoning);
}

constexpr Kernels kEmulated{with_poison<&Kernels::linear>,      with_poison<&Kernels::norm>,
                            with_poison<&Kernels::mlp>,         with_poison<&Kernels::attention>,
                            with_poison<&Kernels::attend>,      with_poison<&Kernels::depthwise>,
                            with_poison<&Kernels::elementwise>, with_poison<&Kernels::merge>};

}  // namespace

Target target_for(const torch::stable::Tensor& x, DType dtype) {
  if (x.is_cuda()) throw std::invalid_argument("the emulator takes CPU tensors");
  if (dtype == DType::fp32) {
    throw std::invalid_argument("the CUDA kernels take bfloat16 and float16, not float32");
  }
  return {kEmulated, simt::stream()};
}

}  // namespace s4ext::bindings
