// The depthwise 3x3 convolution. A thread keeps the filters of eight channels in registers and
// walks down one column of a map, adding each row that it reads to three running sums. A block
// takes 64 channels of 16 neighbouring columns, which share their reads in L1.
#include "cuda/families.h"
#include "cuda/vectors.h"

namespace s4ext::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLanesPerToken = 8;
constexpr int kChannels = kLanesPerToken * kVector, kColumns = kThreads / kLanesPerToken;

// What one step down a column reads: a row's three tokens, and the residual of the row above.
struct Inputs {
  Vector x[3], residual;
};

template <class Type>
struct RunningSums {
  float filter[3][3][kVector], bias[kVector];
  float above[kVector] = {}, level[kVector];  // for the row above the next input, and for its own

  S4EXT_DEVICE RunningSums(const DepthwiseParams& p, int channel) {
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      unpack<Type>(load_global(p.filter.data + tap * p.filter.ld + channel),
                   filter[tap / 3][tap % 3]);
    }
    unpack<Type>(load_global(p.bias + channel), bias);
#pragma unroll
    for (int i = 0; i < kVector; ++i) level[i] = bias[i];
  }

  // Takes the next row, which completes the one above it.
  S4EXT_DEVICE void add(const Inputs& inputs, float (&complete)[kVector]) {
    float x[3][kVector], residual[kVector];
#pragma unroll
    for (int dx = 0; dx < 3; ++dx) unpack<Type>(inputs.x[dx], x[dx]);
    unpack<Type>(inputs.residual, residual);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const auto with_row = [&](int dy, float sum) {
#pragma unroll
        for (int dx = 0; dx < 3; ++dx) sum = fmaf(x[dx][i], filter[dy][dx][i], sum);
        return sum;
      };
      complete[i] = with_row(2, above[i]) + residual[i];
      above[i] = with_row(1, level[i]);
      level[i] = with_row(0, bias[i]);
    }
  }
};

template <class Type>
__global__ void __launch_bounds__(kThreads, 3)
    depthwise_kernel(const __grid_constant__ DepthwiseParams p) {
  const auto [strip, slice] = p.slices.split(block_index());
  const int side = p.side.value;
  const int channel = slice * kChannels + thread_index() % kLanesPerToken * kVector;
  const auto parts = p.side.split(strip * kColumns + thread_index() / kLanesPerToken);
  const int image = parts.quotient, column = parts.remainder;
  if (image >= p.images || channel >= p.padded) return;

  const Element* x = p.x.token(image, column) + channel;
  const Element* residual = p.residual.token(image, column) + channel;
  const auto read = [&](int row) {
    Inputs inputs{};
    if (row < side) {
      const Element* centre = x + int64_t{row * side} * p.x.ld;
      if (column > 0) inputs.x[0] = load_global(centre - p.x.ld);
      inputs.x[1] = load_global(centre);
      if (column + 1 < side) inputs.x[2] = load_global(centre + p.x.ld);
    }
    if (row > 0 && row <= side) {
      inputs.residual = load_global(residual + int64_t{(row - 1) * side} * p.residual.ld);
    }
    return inputs;
  };

  Inputs next = read(0);
  RunningSums<Type> sums(p, channel);
  Element* out = p.out + (int64_t{image} * side * side + column) * p.padded + channel;
#pragma unroll 1
  for (int row = 0; row <= side; ++row) {
    const Inputs inputs = next;
    next = read(row + 1);
    float values[kVector];
    sums.add(inputs, values);
    if (p.gelu) {
#pragma unroll
      for (float& value : values) value = gelu(value);
    }
    if (row > 0) store_global(out + int64_t{(row - 1) * side} * p.padded, pack<Type>(values));
  }
}

}  // namespace

void convolve_depthwise(DepthwiseParams params, const Launcher& launcher) {
  params.slices = Divisor(ceil_div(params.padded, kChannels));
  const int64_t strips = ceil_div(narrow(int64_t{params.images} * params.side.value), kColumns);
  launcher.with_type([&](auto type) {
    launcher.launch(depthwise_kernel<decltype(type)>, strips * params.slices.value, kThreads, 0,
                    params);
  });
}

}  // namespace s4ext::cuda
