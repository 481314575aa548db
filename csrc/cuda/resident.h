// Whole rows of x that stay in shared memory, normalised, while a block streams weights past them.
#pragma once

#include "cuda/pipeline.h"
#include "cuda/product.h"
#include "cuda/row_norm.h"

namespace s4ext::cuda {

// Laid out as swizzled panels of 64 columns, followed by the norm's weight and bias.
template <class Type, class Tiles>
class ResidentRows {
 public:
  static constexpr int kRowBytes = Swizzled<kPanel>::kRowBytes;
  static constexpr int kPanelBytes = Tiles::kRows * kRowBytes;
  static constexpr int kBytesPerPanel = kPanelBytes + 2 * kRowBytes;
  static_assert(kPanel == kTeamColumns);

  S4EXT_DEVICE ResidentRows(Shared memory, int width) : memory_(memory), width_(width) {}

  S4EXT_DEVICE int panels() const { return unsigned(width_ + kPanel - 1) / kPanel; }

  // Starts the copies, as one group.
  S4EXT_DEVICE void fetch(Matrix x, int rows, const RowNorm& norm) const {
#pragma unroll 1
    for (int column = 0; column < width_; column += kPanel) {
      Tiles::template copy_inputs<kPanel>(panel(column), corner(x, 0, column), rows,
                                          width_ - column);
    }
    if (norm.weight) {
      fetch_vector(norm_weight(0), norm.weight);
      fetch_vector(norm_bias(0), norm.bias);
    }
    commit_copies();
  }

  // Normalises in place. The pipeline's next barrier publishes the result.
  template <class Ring>
  S4EXT_DEVICE void normalise(const RowNorm& norm, const Ring& pipeline) const {
    if (!norm.weight) return;
    pipeline.acquire_earlier_copies();
    constexpr int kTeams = Tiles::kThreads / kTeam, kCount = Tiles::kRows / kTeams;
    const unsigned own = Swizzled<kPanel>::offset(team_index(), team_column());
    const auto at = [&](int row, int column) {
      return panel(column) + own + row * kTeams * kRowBytes;
    };
    Moments moments[kCount];
    measure_rows<Type>([&](int row, int column) { return load_shared(at(row, column)); }, width_,
                       norm, moments);
#pragma unroll 1
    for (int column = team_column(); column < width_; column += kPanel) {
      const Affine<Type> affine(load_shared(norm_weight(column)), load_shared(norm_bias(column)));
      Vector vectors[kCount];
#pragma unroll
      for (int row = 0; row < kCount; ++row) vectors[row] = load_shared(at(row, column));
#pragma unroll
      for (int row = 0; row < kCount; ++row) {
        store_shared(at(row, column), affine.apply(vectors[row], moments[row]));
      }
    }
  }

  // Adds the rows times a tile of weights that arrives one panel a stage. `copy` is the
  // pipeline's producer, called halfway through a stage as in CutWalker.
  template <class Ring, class Copy>
  S4EXT_DEVICE void multiply(Sums<Type, Tiles>& sums, bool active, Ring& pipeline,
                             Copy& copy) const {
    constexpr int kHalf = kPanel / 2;
#pragma unroll 1
    for (int column = 0; column < width_; column += kPanel) {
      const Operand<kPanel> x{panel(column), 0}, w{pipeline.acquire(), 0};
      if (active) sums.template add<kHalf>(x, w, 0);
      pipeline.fill(copy);
      if (active && column + kHalf < width_) sums.template add<kHalf>(x, w, kHalf);
    }
  }

 private:
  S4EXT_DEVICE Shared panel(unsigned column) const {
    return memory_ + column / kPanel * kPanelBytes;
  }

  S4EXT_DEVICE Shared norm_weight(int column) const {
    return memory_ + panels() * kPanelBytes + column * 2;
  }

  S4EXT_DEVICE Shared norm_bias(int column) const {
    return norm_weight(column) + panels() * kRowBytes;
  }

  S4EXT_DEVICE void fetch_vector(Shared to, const Element* from) const {
#pragma unroll 1
    for (int column = thread_index() * kVector; column < width_;
         column += Tiles::kThreads * kVector) {
      copy_async(to + column * 2, from + column, bytes_within(width_ - column));
    }
  }

  Shared memory_;
  int width_;
};

}  // namespace s4ext::cuda
