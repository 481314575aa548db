#include "bindings/arguments.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>

#include "cpu/panels.h"

namespace s4ext::bindings {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 24;
constexpr int64_t kScratchAlignment = 256;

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

Call::Call(const Tensor& x, bool alone)
    : x_(x),
      alone_(alone),
      device_{x.is_cuda(), x.get_device_index()},
      scalar_type_(x.scalar_type()),
      dtype_(dtype_of(x)),
      device_guard_(make_current(x)),
      target_(target_for(x, dtype_)) {}

void Call::next() {
  extents_.clear();
  overflow_.clear();
  if (requested_bytes_ > block_bytes_) {
    block_.reset();
    block_bytes_ = requested_bytes_;
  }
  requested_bytes_ = 0;
}

Call::Extent Call::extent(std::string_view name, const View& tensor, ScalarType type) const {
  require(tensor.defined, name, " is missing");
  require(tensor.device == device_, name, " is not on the device of x");
  require(tensor.type == type, name, " has type ", tensor.type, ", not ", type);
  const int64_t span = tensor.span();
  if (span == 0) return {0, 0};

  require(span <= tensor.stored, name, " has shape ", tensor.sizes, " but its storage holds ",
          std::max<int64_t>(tensor.stored, 0) * tensor.element_bytes, " bytes");
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  require(begin != 0 && begin % tensor.element_bytes == 0, name,
          " does not start on an element boundary");
  return {begin, begin + span * tensor.element_bytes};
}

const void* Call::input(std::string_view name, const View& tensor, int64_t dims) {
  extents_.push_back(extent(name, tensor, scalar_type_));
  require(tensor.dim() == dims, name, " must have ", dims, " dimensions, but has shape ",
          tensor.sizes);
  require(tensor.span() == 0 || tensor.size(dims - 1) == 1 || tensor.stride(dims - 1) == 1,
          "the last dimension of ", name, " must be contiguous");
  return reinterpret_cast<const void*>(extents_.back().begin);
}

Rows Call::matrix(std::string_view name, const View& tensor, int64_t rows, int64_t columns) {
  const void* data = input(name, tensor, 2);
  require(tensor.size(0) >= rows && tensor.size(1) >= columns, name, " has shape ", tensor.sizes,
          ", but the slice is [", rows, ", ", columns, "]");
  return {data, tensor.stride(0)};
}

Tokens Call::tokens(std::string_view name, const View& tensor, const std::vector<int64_t>& shape) {
  const void* data = input(name, tensor, 3);
  require(std::ranges::equal(tensor.sizes, shape), name, " must have shape ", Shape{{shape}},
          ", but has shape ", tensor.sizes);
  // The stride of a dimension of one is arbitrary.
  return {data, shape[0] > 1 ? tensor.stride(0) : 0, shape[1] > 1 ? tensor.stride(1) : 0};
}

const void* Call::vector(std::string_view name, const OptionalView& tensor, int64_t size) {
  if (!tensor) return nullptr;
  const void* data = input(name, *tensor, 1);
  require(tensor->size(0) >= size, name, " has ", tensor->size(0), " elements, but the slice has ",
          size);
  return data;
}

Norm Call::norm(const OptionalView& weight, const OptionalView& bias, double eps, int64_t width) {
  require(weight.has_value() == bias.has_value(), "a norm needs both its weight and its bias");
  require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, not ", eps);
  return {vector("the norm's weight", weight, width), vector("the norm's bias", bias, width),
          static_cast<float>(eps)};
}

Layer Call::layer(std::string_view name, const View& weight, const OptionalView& bias,
                  int64_t out_features, int64_t in_features) {
  const void* bias_data = vector(std::string("the bias of ").append(name), bias, out_features);
  require(weight.defined, name, " is missing");
  if (weight.type == ScalarType::Char) {
    return int8_layer(name, weight, bias_data, out_features, in_features);
  }
  if (weight.dim() != 4 || target_.panel_pair == 0) {
    return {matrix(name, weight, out_features, in_features), bias_data, false};
  }
  const int pair = target_.panel_pair;
  extents_.push_back(extent(name, weight, panel_type(pair)));
  require(weight.is_contiguous() && weight.size(2) == kPanelWidth && weight.size(3) == pair, name,
          " has shape ", weight.sizes, ": it is no matrix, nor packed for these kernels");
  require(weight.size(0) * kPanelWidth >= out_features && weight.size(1) * pair >= in_features,
          name, " is packed too small for the slice [", out_features, ", ", in_features, "]");
  return {{weight.data, weight.size(1) * kPanelWidth * pair}, bias_data, true};
}

// The layouts are those of cpu/panels.h and s4ext/ops/int8.py. The factors come first, and then
// each row or panel starts with its scales.
Layer Call::int8_layer(std::string_view name, const View& weight, const void* bias,
                       int64_t out_features, int64_t in_features) {
  constexpr int64_t kWord = 4, kAlignment = 16, kRowHeader = 128;
  extents_.push_back(extent(name, weight, ScalarType::Char));
  const bool packed = target_.panel_pair != 0;
  const bool has_layout =
      packed ? weight.dim() == 4 && weight.size(2) == kPanelWidth && weight.size(3) == kWord
             : weight.dim() == 2 && weight.size(1) % kAlignment == 0;
  require(has_layout && weight.is_contiguous() && extents_.back().begin % kAlignment == 0, name,
          " is int8 of shape ", weight.sizes, ", but was not quantised for these kernels");
  const int64_t outputs = packed ? (weight.size(0) - 1) * kPanelWidth : weight.size(0) - kWord;
  const int64_t needed = packed ? cpu::int8_panel_depth(in_features) : kRowHeader + in_features;
  require(outputs >= out_features && weight.size(1) >= needed, name,
          " is quantised too small for the slice [", out_features, ", ", in_features, "]");
  const int64_t ld = weight.size(1) * (packed ? kPanelWidth * kWord : 1);
  const char* first = static_cast<const char*>(weight.data) + (packed ? 1 : kWord) * ld;
  const Int8 int8 = {reinterpret_cast<const float*>(first), static_cast<const float*>(weight.data)};
  return {{first + (packed ? kPanelWidth * kWord : kRowHeader), ld}, bias, packed, int8};
}

void* Call::output(const Output& tensor, const std::vector<int64_t>& shape, ScalarType type) {
  const Extent written = extent("the output", tensor, type);
  require(std::ranges::equal(tensor.sizes, shape) && tensor.is_contiguous(),
          "the output must be contiguous with shape ", Shape{{shape}}, ", but has shape ",
          tensor.sizes);
  for (const Extent& other : extents_) {
    require(written.end <= other.begin || other.end <= written.begin,
            "the output overlaps another argument");
  }
  extents_.push_back(written);
  return tensor.data;
}

std::vector<OutputLayer> Call::output_layers(std::string_view name,
                                             const std::vector<View>& weights,
                                             const std::vector<View>& biases,
                                             const std::vector<int64_t>& sizes, int64_t unit,
                                             const std::vector<Output>& outputs,
                                             const std::vector<int64_t>& shape) {
  require(sizes.size() == outputs.size(), sizes.size(), " sizes need as many outputs, not ",
          outputs.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(sizes[i] > (i ? sizes[i - 1] : 0), "sizes must be positive and ascend, not ",
            Shape{{sizes}});
  }
  const bool is_shared = weights.size() == 1;
  require(is_shared || weights.size() == sizes.size(), sizes.size(), " sizes need one ", name,
          " or one each, not ", weights.size());
  require(biases.empty() || biases.size() == weights.size(), "every ", name,
          " must have a bias, or none may");
  std::vector<OutputLayer> layers(weights.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    layers[i].layer = layer(name, weights[i], biases.empty() ? OptionalView{} : biases[i],
                            shape.back(), (is_shared ? sizes.back() : sizes[i]) * unit);
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    layers[is_shared ? 0 : i].cuts.push_back({sizes[i], output(outputs[i], shape, scalar_type_)});
  }
  return layers;
}

void* Call::allocate(size_t bytes) {
  // On CUDA the allocator reuses freed memory in stream order, so queued kernels keep theirs.
  const auto from_torch = [&](size_t size) {
    return torch::stable::new_empty(x_, {static_cast<int64_t>(size)}, ScalarType::Byte);
  };
  const size_t offset = requested_bytes_;
  requested_bytes_ += round_up(bytes, kScratchAlignment);
  if (requested_bytes_ > block_bytes_) {
    if (offset == 0) block_.reset();
    return overflow_.emplace_back(from_torch(bytes)).mutable_data_ptr();
  }
  if (!block_) block_ = from_torch(block_bytes_);
  return static_cast<char*>(block_->mutable_data_ptr()) + offset;
}

int Call::threads() const {
  return alone_ ? 1 : static_cast<int>(torch::stable::get_num_threads());
}

void Call::run_workers(int workers, const std::function<void(int)>& work) const {
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(static_cast<int>(worker));
  });
}

}  // namespace s4ext::bindings
