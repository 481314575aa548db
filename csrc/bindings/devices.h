// Which kernels serve a tensor. The product and the tests' emulator each implement this.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include "kernels.h"

namespace s4ext::bindings {

struct Target {
  const Kernels& kernels;
  void* stream = nullptr;
  int panel_pair = 0;  // inputs that a packed weight interleaves; 0 where weights are never packed
};

// Throws if no kernels serve this device and type.
Target target_for(const torch::stable::Tensor& x, DType dtype);

}  // namespace s4ext::bindings
