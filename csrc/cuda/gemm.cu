// The plain product, for any depth: a block owns one tile of the output and streams both operands
// through the pipeline. Cuts along the depth are written as the sums pass them, so the output
// projections of 5, 6 and 7 heads cost that of 7.
#include "cuda/families.h"
#include "cuda/product.h"

namespace s4ext::cuda {
namespace {

template <int Size, int Stages>
struct GemmTraits {
  using Tiles = Tiling<2, 2, Size, Size>;
  static constexpr int kStages = Stages;
  static constexpr int kOperandBytes = Size * Swizzled<kPanel>::kRowBytes;
  static constexpr int kStageBytes = 2 * kOperandBytes;
};

// 96 KB fit every supported card, and twice on an H100, where one block's stores then overlap the
// other's products.
using LargeTiles = GemmTraits<128, 3>;
using SmallTiles = GemmTraits<64, 4>;

template <class Type, class Traits>
__global__ void __launch_bounds__(Traits::Tiles::kThreads)
    gemm_kernel(const __grid_constant__ GemmParams p) {
  using Tiles = typename Traits::Tiles;
  const auto writer = TileWriter<Type, Tiles, false>::of_block(p.epilogue);
  const int64_t first_row = writer.first_row;
  const int first_column = writer.first_column;
  const int depth = p.cuts.depth[p.cuts.count - 1];

  int next = 0;
  const auto copy = [&](Shared stage) {
    if (next >= depth) return;
    Tiles::template copy_inputs<kPanel>(stage, corner(p.x, first_row, next), writer.rows(),
                                        depth - next);
    Tiles::template copy_weights<kPanel>(stage + Traits::kOperandBytes,
                                         corner(p.weight, first_column, next),
                                         p.epilogue.columns - first_column, depth - next);
    next += kPanel;
  };
  Pipeline<Traits::kStageBytes> pipeline(shared_memory(), Traits::kStages);
  pipeline.start(copy);

  Sums<Type, Tiles> sums(Bias<Tiles>(p.bias, first_column, p.epilogue.columns));
  CutWalker walker(p.cuts, writer.warp_has_outputs());
#pragma unroll 1
  for (int input = 0; input < depth; input += kPanel) {
    const Shared stage = pipeline.acquire();
    walker.consume(sums, Operand<kPanel>{stage, input},
                   Operand<kPanel>{stage + Traits::kOperandBytes, input}, writer,
                   [&] { pipeline.fill(copy); });
  }
}

template <class Traits>
void launch(const GemmParams& params, const Launcher& launcher) {
  launcher.with_type([&](auto type) {
    launcher.launch(gemm_kernel<decltype(type), Traits>,
                    count_tiles<typename Traits::Tiles>(params.epilogue), Traits::Tiles::kThreads,
                    Traits::kStages * Traits::kStageBytes, params);
  });
}

bool suits_large_tiles(const Epilogue& shape, const Launcher& launcher) {
  return shape.rows > SmallTiles::Tiles::kRows && shape.columns > SmallTiles::Tiles::kColumns &&
         launcher.keeps_busy(count_tiles<LargeTiles::Tiles>(shape));
}

}  // namespace

void gemm(const GemmParams& params, const Launcher& launcher) {
  if (suits_large_tiles(params.epilogue, launcher)) return launch<LargeTiles>(params, launcher);
  launch<SmallTiles>(params, launcher);
}

}  // namespace s4ext::cuda
