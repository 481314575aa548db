// The slow path of every operator. Arrays whose rows are off a 16-byte boundary pass through
// aligned scratch, so the tensor-core kernels have one path, and the same bits at any alignment.
#include "cuda/families.h"
#include "cuda/vectors.h"

namespace s4ext::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyParams p) {
  const int64_t index = int64_t{block_index()} * kThreads + thread_index();
  const int per_row = (p.columns + p.zeros + kVector - 1) / kVector;
  const int64_t row = index / per_row;
  if (row >= p.rows) return;
  const int column = int(index - row * per_row) * kVector, count = p.columns - column;
  const Element* from = p.from + column;
  int64_t outer = row;
  int inner = 0;
  if (p.inner_rows > 1 || p.middle.count > 1) {
    const int64_t run = row / p.inner_rows;
    inner = row - run * p.inner_rows;
    outer = run / p.middle.count;
    from += (run - outer * p.middle.count) * p.middle.ld + inner * p.inner.ld;
  }
  store_partial(p.to + row * p.to_ld + column,
                load_partial(from + outer * p.from_ld, inner < p.inner.count ? count : 0),
                p.pad ? kVector : count);
}

}  // namespace

void copy_rows(const CopyParams& params, const Launcher& launcher) {
  const int64_t vectors = params.rows * ceil_div(params.columns + params.zeros, kVector);
  launcher.launch(copy_kernel, ceil_div(vectors, kThreads), kThreads, 0, params);
}

}  // namespace s4ext::cuda
