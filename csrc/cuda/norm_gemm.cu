// Norm and product in one pass, made for QKV. A block reads 128 rows once, normalises them in
// shared memory and streams all the weights past them, 192 outputs at a time: q, k and v of one
// head of 64. The pipeline runs on from one tile of outputs to the next.
#include "cuda/families.h"
#include "cuda/resident.h"

namespace s4ext::cuda {
namespace {

using Tiles = Tiling<2, 4, 128, 192>;
constexpr int kStageBytes = Tiles::kColumns * Swizzled<kPanel>::kRowBytes;

template <class Type>
__global__ void __launch_bounds__(Tiles::kThreads)
    norm_gemm_kernel(const __grid_constant__ NormGemmParams p) {
  const int64_t first_row = int64_t{block_index()} * Tiles::kRows;
  const int outputs = p.epilogue.columns;
  const ResidentRows<Type, Tiles> x(shared_memory() + p.stages * kStageBytes, p.width);
  x.fetch(corner(p.x, first_row, 0), rows_within(p.epilogue.rows - first_row, Tiles::kRows),
          p.norm);

  int next_output = 0, next_input = 0;
  const auto copy = [&](Shared stage) {
    if (next_output >= outputs) return;
    Tiles::copy_weights<kPanel>(stage, corner(p.weight, next_output, next_input),
                                outputs - next_output, p.width - next_input);
    next_input += kPanel;
    if (next_input >= p.width) {
      next_input = 0;
      next_output += Tiles::kColumns;
    }
  };
  Pipeline<kStageBytes> pipeline(shared_memory(), p.stages);
  pipeline.start(copy);
  Bias<Tiles> bias(p.bias, 0, outputs);
  x.normalise(p.norm, pipeline);

  TileWriter<Type, Tiles, false> writer(p.epilogue, first_row, 0);
#pragma unroll 1
  for (; writer.first_column < outputs; writer.first_column += Tiles::kColumns) {
    Sums<Type, Tiles> sums(bias);
    bias = Bias<Tiles>(p.bias, writer.first_column + Tiles::kColumns, outputs);
    const bool active = writer.warp_has_outputs();
    x.multiply(sums, active, pipeline, copy);
    if (active) writer.write(p.out, [&](int m, int g) { return sums.group(m, g); });
  }
}

int64_t resident_bytes(int width) {
  return ceil_div(width, kPanel) * ResidentRows<Bf16, Tiles>::kBytesPerPanel;
}

}  // namespace

bool suits_norm_gemm(int64_t rows, int width, const Launcher& launcher) {
  return launcher.stages_beside(resident_bytes(width), kStageBytes) >= kMinStages &&
         launcher.keeps_busy(ceil_div(rows, Tiles::kRows));
}

void norm_gemm(NormGemmParams params, const Launcher& launcher) {
  const int fixed_bytes = resident_bytes(params.width);
  params.stages = launcher.stages_beside(fixed_bytes, kStageBytes);
  launcher.with_type([&](auto type) {
    launcher.launch(norm_gemm_kernel<decltype(type)>, ceil_div(params.epilogue.rows, Tiles::kRows),
                    Tiles::kThreads, fixed_bytes + params.stages * kStageBytes, params);
  });
}

}  // namespace s4ext::cuda
