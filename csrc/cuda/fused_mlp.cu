// The whole MLP in one kernel. A block keeps its rows, normalised, in shared memory and their
// output sums in registers. For each chunk of 128 hidden channels it multiplies by fc1, puts the
// GELU in shared memory, and adds that times fc2 to the sums. One pipeline carries both weights.
// Main memory sees x and the outputs; the weights come from L2, once a block, which is why a block
// takes as many rows as its registers hold.
#include "cuda/families.h"
#include "cuda/resident.h"

namespace s4ext::cuda {
namespace {

constexpr int kChunk = 128;
constexpr int kFc2Depth = 32;  // of a stage: its rows span the whole width

template <int Rows, int Width>
struct MlpTraits {
  using Hidden = Tiling<2, 4, Rows, kChunk>;
  using Output = Tiling<2, 4, Rows, Width>;
  static constexpr int kRows = Rows, kWidth = Width;
  static constexpr int kStageBytes =
      std::max(kChunk * Swizzled<kPanel>::kRowBytes, Width* Swizzled<kFc2Depth>::kRowBytes);
  static constexpr int kHiddenBytes = Rows * Swizzled<kChunk>::kRowBytes;
  static constexpr int kFixedBytes =
      kHiddenBytes + Width / kPanel * ResidentRows<Bf16, Hidden>::kBytesPerPanel;
};

// Starts the copies of each stage in the order of use: a chunk's fc1 panels, then its fc2 columns.
template <class Traits>
struct WeightStream {
  const FusedMlpParams& p;
  int hidden;
  int chunk = 0;
  int position = 0;  // below kWidth an input of fc1; from there on, kWidth + an input of fc2

  S4EXT_DEVICE void operator()(Shared stage) {
    const int width = p.epilogue.columns;
    if (position < Traits::kWidth) {
      if (chunk >= hidden) return;
      Traits::Hidden::template copy_weights<kPanel>(stage, corner(p.fc1, chunk, position),
                                                    hidden - chunk, width - position);
      position += kPanel;
      return;
    }
    const int input = chunk + position - Traits::kWidth;
    if (input >= hidden) return;
    Traits::Output::template copy_weights<kFc2Depth>(stage, corner(p.fc2, 0, input), width,
                                                     hidden - input);
    position += kFc2Depth;
    if (position == Traits::kWidth + kChunk) {
      position = 0;
      chunk += kChunk;
    }
  }
};

template <class Type, class Tiles>
S4EXT_DEVICE void store_gelu(const Sums<Type, Tiles>& sums, Shared tile) {
#pragma unroll
  for (int m = 0; m < Tiles::kSquaresDown; ++m) {
#pragma unroll
    for (int n = 0; n < Tiles::kSquaresAcross; ++n) {
      float values[kVector];
      sums.gather(sums.group(m, n / 2), n, values);
#pragma unroll
      for (float& value : values) value = gelu(value);
      const unsigned offset = Swizzled<kChunk>::offset(quad_index(), Tiles::vector_column(n / 2));
      const int row = Tiles::warp_row() + m * kStep + (Tiles::in_lower_half(n) ? 8 : 0);
      store_shared(tile + offset + row * Swizzled<kChunk>::kRowBytes, pack<Type>(values));
    }
  }
}

template <class Type, class Traits>
__global__ void __launch_bounds__(Traits::Output::kThreads)
    fused_mlp_kernel(const __grid_constant__ FusedMlpParams p) {
  using Hidden = typename Traits::Hidden;
  using Output = typename Traits::Output;
  const int64_t first_row = int64_t{block_index()} * Traits::kRows;
  const int width = p.epilogue.columns, hidden = p.cuts.depth[p.cuts.count - 1];
  const TileWriter<Type, Output, true> writer(p.epilogue, first_row, 0);

  const Shared activations = shared_memory();
  const ResidentRows<Type, Hidden> x(activations + Traits::kHiddenBytes, width);
  x.fetch(corner(p.x, first_row, 0), writer.rows(), p.norm);
  WeightStream<Traits> copy{p, hidden};
  Pipeline<Traits::kStageBytes> pipeline(shared_memory() + Traits::kFixedBytes, p.stages);
  pipeline.start(copy);
  Bias<Hidden> fc1_bias(p.fc1_bias, 0, hidden);
  const Bias<Output> fc2_bias(p.fc2_bias, 0, width);
  x.normalise(p.norm, pipeline);

  Sums<Type, Output> sums(fc2_bias);
  CutWalker walker(p.cuts, writer.warp_has_outputs());
#pragma unroll 1
  for (int chunk = 0; chunk < hidden; chunk += kChunk) {
    Sums<Type, Hidden> hidden_sums(fc1_bias);
    const bool active =
        Hidden::warp_row() < writer.rows() && chunk + Hidden::group_column(0) < hidden;
    // Its barriers also end the last chunk's reads of `activations`.
    x.multiply(hidden_sums, active, pipeline, copy);
    if (active) store_gelu(hidden_sums, activations);
    fc1_bias = Bias<Hidden>(p.fc1_bias, chunk + kChunk, hidden);
#pragma unroll 1
    for (int input = chunk; input < chunk + kChunk && input < hidden; input += kFc2Depth) {
      const Operand<kFc2Depth> fc2{pipeline.acquire(), input};
      walker.consume(sums, Operand<kChunk>{activations, chunk}, fc2, writer,
                     [&] { pipeline.fill(copy); });
    }
  }
}

// Calls `body` with the traits for a width, and returns whether there are any.
template <class Body>
bool with_traits(int width, Body body) {
  const auto offer = [&](auto traits) {
    const bool fits = width <= traits.kWidth;
    if (fits) body(traits);
    return fits;
  };
  return offer(MlpTraits<128, 64>{}) || offer(MlpTraits<128, 128>{}) ||
         offer(MlpTraits<128, 192>{}) || offer(MlpTraits<128, 256>{}) ||
         offer(MlpTraits<96, 320>{}) || offer(MlpTraits<96, 384>{}) || offer(MlpTraits<64, 448>{});
}

}  // namespace

bool suits_fused_mlp(int64_t rows, int width, const Launcher& launcher) {
  bool suits = false;
  with_traits(width, [&]<class Traits>(Traits) {
    suits = launcher.stages_beside(Traits::kFixedBytes, Traits::kStageBytes) >= kMinStages &&
            launcher.keeps_busy(ceil_div(rows, Traits::kRows));
  });
  return suits;
}

void fused_mlp(FusedMlpParams params, const Launcher& launcher) {
  with_traits(params.epilogue.columns, [&]<class Traits>(Traits) {
    params.stages = launcher.stages_beside(Traits::kFixedBytes, Traits::kStageBytes);
    launcher.with_type([&](auto type) {
      launcher.launch(fused_mlp_kernel<decltype(type), Traits>,
                      ceil_div(params.epilogue.rows, Traits::kRows), Traits::Output::kThreads,
                      Traits::kFixedBytes + params.stages * Traits::kStageBytes, params);
    });
  });
}

}  // namespace s4ext::cuda
