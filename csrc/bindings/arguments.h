// Turns tensors into kernel arguments. Whatever passes these checks is safe for a kernel to read.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <optional>
#include <string_view>
#include <vector>

#include "bindings/devices.h"
#include "bindings/require.h"
#include "bindings/view.h"
#include "kernels.h"

namespace s4ext::bindings {

// The element type of a packed weight whose words hold `pair` inputs.
inline ScalarType panel_type(int pair) {
  return pair == 2 ? ScalarType::BFloat16 : ScalarType::Float;
}

// Requires 1 <= value <= 2^24: far above real use, and no product of two such sizes overflows.
int64_t checked_size(std::string_view name, int64_t value);

// Operator calls, one after another, on the device and in the type of `x`.
class Call final : public Context {
 public:
  // A call that is `alone` runs within one of the CPU's threads, and takes no others.
  explicit Call(const Tensor& x, bool alone = false);

  DType dtype() const { return dtype_; }
  ScalarType scalar_type() const { return scalar_type_; }
  const Target& target() const { return target_; }

  // Forgets the call that has ended. The next one reuses its scratch.
  void next();

  // A tensor of `dims` dimensions whose last one is contiguous.
  const void* input(std::string_view name, const View& tensor, int64_t dims);
  Rows matrix(std::string_view name, const View& tensor, int64_t rows, int64_t columns);
  Tokens tokens(std::string_view name, const View& tensor, const std::vector<int64_t>& shape);
  const void* vector(std::string_view name, const OptionalView& tensor, int64_t size);
  Norm norm(const OptionalView& weight, const OptionalView& bias, double eps, int64_t width);
  Layer layer(std::string_view name, const View& weight, const OptionalView& bias,
              int64_t out_features, int64_t in_features);

  // Outputs come last: each is checked against all tensors before it.
  void* output(const Output& tensor, const std::vector<int64_t>& shape, ScalarType type);
  // One weight for all `sizes` or one for each, with as many biases or none. A size counts `unit`s
  // of inputs.
  std::vector<OutputLayer> output_layers(std::string_view name, const std::vector<View>& weights,
                                         const std::vector<View>& biases,
                                         const std::vector<int64_t>& sizes, int64_t unit,
                                         const std::vector<Output>& outputs,
                                         const std::vector<int64_t>& shape);

  void* allocate(size_t bytes) override;
  void* stream() const override { return target_.stream; }
  int threads() const override;
  void run_workers(int workers, const std::function<void(int)>& work) const override;

 private:
  struct Extent {
    uintptr_t begin, end;
  };

  Extent extent(std::string_view name, const View& tensor, ScalarType type) const;
  Layer int8_layer(std::string_view name, const View& weight, const void* bias,
                   int64_t out_features, int64_t in_features);

  Tensor x_;
  bool alone_;
  Device device_;
  ScalarType scalar_type_;
  DType dtype_;
  std::optional<torch::stable::accelerator::DeviceGuard> device_guard_;
  Target target_;
  std::vector<Extent> extents_;
  // Scratch comes from one block that is as large as any earlier call needed, and else from torch.
  std::optional<Tensor> block_;
  size_t block_bytes_ = 0, requested_bytes_ = 0;
  std::vector<Tensor> overflow_;
};

}  // namespace s4ext::bindings
