#include "bindings/arguments.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>

namespace s4ext::bindings {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 24;

struct Shape {
  torch::headeronly::IntHeaderOnlyArrayRef sizes;

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (size_t i = 0; i < shape.sizes.size(); ++i) out << (i ? ", " : "") << shape.sizes[i];
    return out << ']';
  }
};

DType dtype_of(const Tensor& x) {
  const ScalarType type = x.scalar_type();
  if (type == ScalarType::BFloat16) return DType::bf16;
  if (type == ScalarType::Half) return DType::fp16;
  require(type == ScalarType::Float, "no kernels take tensors of type ", type);
  return DType::fp32;
}

using OptionalGuard = std::optional<torch::stable::accelerator::DeviceGuard>;

OptionalGuard make_current(const Tensor& x) {
  return x.is_cuda() ? OptionalGuard(std::in_place, x.get_device_index()) : std::nullopt;
}

}  // namespace

int64_t checked_size(std::string_view name, int64_t value) {
  require(value >= 1 && value <= kMaxSize, name, " must be from 1 to ", kMaxSize, ", not ", value);
  return value;
}

Call::Call(const Tensor& x)
    : x_(x), dtype_(dtype_of(x)), device_guard_(make_current(x)), target_(target_for(x, dtype_)) {}

Call::Extent Call::extent(std::string_view name, const Tensor& tensor, ScalarType type) const {
  require(tensor.defined(), name, " is missing");
  require(tensor.is_cuda() == x_.is_cuda() && tensor.get_device_index() == x_.get_device_index(),
          name, " is not on the device of x");
  require(tensor.scalar_type() == type, name, " has type ", tensor.scalar_type(), ", not ", type);
  if (tensor.numel() == 0) return {0, 0};

  const auto element = static_cast<int64_t>(tensor.element_size());
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t span = 1, stored_bytes = 0;
  for (size_t i = 0; i < sizes.size(); ++i) span += (sizes[i] - 1) * strides[i];
  // Sharded training frees a parameter's storage and leaves its shape in place.
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &stored_bytes));
  require(tensor.storage_offset() + span <= stored_bytes / element, name, " has shape ",
          Shape{sizes}, " but its storage holds ", stored_bytes, " bytes");
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  require(begin != 0 && begin % element == 0, name, " does not start on an element boundary");
  return {begin, begin + span * element};
}

const void* Call::input(std::string_view name, const Tensor& tensor, int64_t dims) {
  extents_.push_back(extent(name, tensor, x_.scalar_type()));
  require(tensor.dim() == dims, name, " must have ", dims, " dimensions, but has shape ",
          Shape{tensor.sizes()});
  require(tensor.numel() == 0 || tensor.size(dims - 1) == 1 || tensor.stride(dims - 1) == 1,
          "the last dimension of ", name, " must be contiguous");
  return reinterpret_cast<const void*>(extents_.back().begin);
}

Rows Call::matrix(std::string_view name, const Tensor& tensor, int64_t rows, int64_t columns) {
  const void* data = input(name, tensor, 2);
  require(tensor.size(0) >= rows && tensor.size(1) >= columns, name, " has shape ",
          Shape{tensor.sizes()}, ", but the slice is [", rows, ", ", columns, "]");
  return {data, tensor.stride(0)};
}

Tokens Call::tokens(std::string_view name, const Tensor& tensor,
                    const std::vector<int64_t>& shape) {
  const void* data = input(name, tensor, 3);
  require(std::ranges::equal(tensor.sizes(), shape), name, " must have shape ", Shape{shape},
          ", but has shape ", Shape{tensor.sizes()});
  // The stride of a dimension of one is arbitrary.
  return {data, shape[0] > 1 ? tensor.stride(0) : 0, shape[1] > 1 ? tensor.stride(1) : 0};
}

const void* Call::vector(std::string_view name, const OptionalTensor& tensor, int64_t size) {
  if (!tensor) return nullptr;
  const void* data = input(name, *tensor, 1);
  require(tensor->size(0) >= size, name, " has ", tensor->size(0), " elements, but the slice has ",
          size);
  return data;
}

Norm Call::norm(const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                int64_t width) {
  require(weight.has_value() == bias.has_value(), "a norm needs both its weight and its bias");
  require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, not ", eps);
  return {vector("the norm's weight", weight, width), vector("the norm's bias", bias, width),
          static_cast<float>(eps)};
}

Layer Call::layer(std::string_view name, const Tensor& weight, const OptionalTensor& bias,
                  int64_t out_features, int64_t in_features) {
  const void* bias_data = vector(std::string("the bias of ").append(name), bias, out_features);
  require(weight.defined(), name, " is missing");
  if (weight.dim() != 4 || target_.panel_pair == 0) {
    return {matrix(name, weight, out_features, in_features), bias_data, false};
  }
  const int pair = target_.panel_pair;
  extents_.push_back(extent(name, weight, panel_type(pair)));
  require(weight.is_contiguous() && weight.size(2) == kPanelWidth && weight.size(3) == pair, name,
          " has shape ", Shape{weight.sizes()}, ": it is no matrix, nor packed for these kernels");
  require(weight.size(0) * kPanelWidth >= out_features && weight.size(1) * pair >= in_features,
          name, " is packed too small for the slice [", out_features, ", ", in_features, "]");
  return {{weight.const_data_ptr(), weight.size(1) * kPanelWidth * pair}, bias_data, true};
}

void* Call::output(const Tensor& tensor, const std::vector<int64_t>& shape, ScalarType type) {
  const Extent written = extent("the output", tensor, type);
  require(std::ranges::equal(tensor.sizes(), shape) && tensor.is_contiguous(),
          "the output must be contiguous with shape ", Shape{shape}, ", but has shape ",
          Shape{tensor.sizes()});
  for (const Extent& other : extents_) {
    require(written.end <= other.begin || other.end <= written.begin,
            "the output overlaps another argument");
  }
  extents_.push_back(written);
  return tensor.mutable_data_ptr();
}

std::vector<Cut> Call::cuts(const std::vector<int64_t>& sizes, const std::vector<Tensor>& outputs,
                            const std::vector<int64_t>& shape) {
  require(sizes.size() == outputs.size(), sizes.size(), " sizes need as many outputs, not ",
          outputs.size());
  std::vector<Cut> cuts;
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(sizes[i] > (i ? sizes[i - 1] : 0), "sizes must be positive and ascend, not ",
            Shape{sizes});
    cuts.push_back({sizes[i], output(outputs[i], shape, x_.scalar_type())});
  }
  return cuts;
}

void* Call::allocate(size_t bytes) {
  // On CUDA the allocator reuses freed memory in stream order, so queued kernels keep theirs.
  scratch_.push_back(torch::stable::new_empty(x_, {static_cast<int64_t>(bytes)}, ScalarType::Byte));
  return scratch_.back().mutable_data_ptr();
}

int Call::threads() const { return static_cast<int>(torch::stable::get_num_threads()); }

void Call::run_workers(int workers, const std::function<void(int)>& work) const {
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(static_cast<int>(worker));
  });
}

}  // namespace s4ext::bindings
