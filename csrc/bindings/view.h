// What the argument checks need to know of a tensor, or of a strided part of one.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <ostream>
#include <span>

namespace s4ext::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

struct Shape : std::span<const int64_t> {
  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
    return out << ']';
  }
};

struct Device {
  bool is_cuda = false;
  int32_t index = 0;

  bool operator==(const Device&) const = default;
};

// It owns neither its memory nor its sizes.
struct View {
  bool defined = false;
  Device device;
  ScalarType type{};
  int64_t element_bytes = 0;
  void* data = nullptr;
  int64_t stored = 0;  // the elements from `data` to the end of its storage
  Shape sizes{}, strides{};

  int64_t dim() const { return static_cast<int64_t>(sizes.size()); }
  int64_t size(int64_t dim) const { return sizes[dim]; }
  int64_t stride(int64_t dim) const { return strides[dim]; }

  // The elements from its first to just past its last.
  int64_t span() const {
    int64_t span = 1;
    for (int64_t i = 0; i < dim(); ++i) {
      if (size(i) == 0) return 0;
      span += (size(i) - 1) * stride(i);
    }
    return span;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int64_t i = dim() - 1; i >= 0; --i) {
      if (size(i) != 1 && stride(i) != expected) return span() == 0;
      expected *= size(i);
    }
    return true;
  }
};

using OptionalView = std::optional<View>;

// A view that a kernel writes to.
struct Output : View {};

inline View view_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  View view{.defined = true,
            .device = {tensor.is_cuda(), tensor.get_device_index()},
            .type = tensor.scalar_type(),
            .element_bytes = static_cast<int64_t>(tensor.element_size()),
            .sizes = {{sizes.data(), sizes.size()}},
            .strides = {{strides.data(), strides.size()}}};
  // Sharded training frees a parameter's storage and leaves its shape in place.
  int64_t stored_bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &stored_bytes));
  view.stored = stored_bytes / view.element_bytes - tensor.storage_offset();
  if (view.stored > 0) view.data = const_cast<void*>(tensor.const_data_ptr());
  return view;
}

inline Output output_of(const Tensor& tensor) {
  Output output{view_of(tensor)};
  if (output.data) output.data = tensor.mutable_data_ptr();
  return output;
}

}  // namespace s4ext::bindings
