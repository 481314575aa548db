// Multiplies codes by int8 panels. A strip of columns takes one group at a time through all rows,
// so that those weights stay in the first-level cache.
#pragma once

namespace s4ext::cpu {
namespace {

template <int kRows, int kVectors>
S4EXT_INLINE void dot_tile(Matrix<uint32_t> codes, const uint32_t* const (&weights)[kVectors],
                           int64_t words, Dots (&dots)[kRows][kVectors]) {
#pragma GCC unroll 2
  for (int64_t word = 0; word < words; ++word) {
    S4EXT_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Words w[kVectors];
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        w[v] = part_of(load_vector<Words>(weights[v] + word * kPanelWidth), part);
      }
      S4EXT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words x = broadcast_word(codes.row(r) + word * kParts + part);
        S4EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) dots[r][v] = add_dot(dots[r][v], x, w[v]);
      }
    }
  }
}

// Fetches the weights that come next, a share with each tile.
class Upcoming {
 public:
  Upcoming(const Panels<uint32_t>& panels, int64_t column, const Group& group, int64_t rows)
      : first_(panels.data),
        index_(column / kPanelWidth * panels.ld + group.begin / kWordInputs * kPanelWidth),
        end_(index_ + ceil_div(group.count, kWordInputs) * kPanelWidth),
        ld_(panels.ld),
        share_(std::min(ceil_div(end_ - index_, ceil_div(rows, kTileRows)), kMostAtOnce)) {}

  S4EXT_INLINE void fetch() {
    for (const int64_t end = std::min(end_, index_ + share_); index_ < end; index_ += kPanelWidth) {
      S4EXT_UNROLL
      for (int panel = 0; panel < ceil_div(kStripColumns, kPanelWidth); ++panel) {
        prefetch(first_, index_ + panel * ld_);
      }
    }
  }

 private:
  static constexpr int64_t kMostAtOnce = 16 * kPanelWidth;

  const uint32_t* first_;
  int64_t index_, end_, ld_, share_;
};

// One cut's results, for one strip.
template <int kVectors>
class Results {
 public:
  Results(const Int8Layer& layer, Columns strip, const Int8Outputs& to)
      : to_(to), column_(strip.begin) {
    const Panels<float> scales = {const_cast<float*>(layer.layer.int8.scales),
                                  layer.layer.weight.ld / kWordInputs};
    biases_ = {{}, lanes_within(strip.end - strip.begin - (kVectors - 1) * kLanes)};
    for (int v = 0; v < kVectors; ++v) {
      scales_[v] = load_vector<Floats>(scales.at(column_ + v * kLanes));
    }
    if (!layer.layer.bias) return;
    with_type(
        {layer.layer.bias, 0, layer.has_bf16_bias},
        S4EXT_VISITOR(auto bias) { biases_.add(bias.data + column_); });
  }

  void choose(int64_t cut) { out_ = to_.cuts[cut].out; }

  S4EXT_INLINE void expect(int64_t first, int64_t end) const {
    for (int64_t row = first; row < end && !to_.is_cached; ++row) {
      at_residual(row, S4EXT_VISITOR(auto* residual) { prefetch_tile_row(residual); });
      at_output(row, S4EXT_VISITOR(auto* out) { prefetch_tile_row(out); });
    }
  }

  S4EXT_INLINE void write(int64_t row, const Floats (&totals)[kVectors]) const {
    TileRow<kVectors> values = biases_;
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values.values[v] = fma(totals[v], scales_[v], biases_.values[v]);
    }
    if (to_.with_gelu) values.apply(gelu_);
    at_residual(row, S4EXT_VISITOR(auto* residual) { values.add(residual); });
    at_output(row, S4EXT_VISITOR(auto* out) { values.store_to(out); });
  }

 private:
  template <class Visit>
  S4EXT_INLINE void at_residual(int64_t row, const Visit& visit) const {
    if (!to_.residual.data) return;
    const int64_t place = to_.residual_places ? to_.residual_places[row] : row;
    with_type(to_.residual, S4EXT_VISITOR(auto residual) { visit(residual.row(place) + column_); });
  }

  template <class Visit>
  S4EXT_INLINE void at_output(int64_t row, const Visit& visit) const {
    const int64_t place = to_.first_row + (to_.places ? to_.places[row] : row);
    const int64_t index = place * to_.ld + column_ - to_.first_column;
    if (to_.is_bf16) return visit(static_cast<Bf16*>(out_) + index);
    visit(static_cast<float*>(out_) + index);
  }

  Int8Outputs to_;
  int64_t column_;
  void* out_ = nullptr;
  Floats scales_[kVectors];
  TileRow<kVectors> biases_;
  Gelu<Bf16> gelu_;
};

template <int kVectors>
__attribute__((noinline)) void multiply_codes(const Int8Layer& layer, void* scratch, int64_t rows,
                                              Columns strip, const Int8Outputs& to) {
  const Panels<uint32_t> panels = {
      static_cast<uint32_t*>(const_cast<void*>(layer.layer.weight.data)),
      layer.layer.weight.ld / kWordInputs};
  Results<kVectors> results(layer, strip, to);
  Arena arena(scratch);
  const Matrix<float> totals = {take_totals(arena, layer, rows), kStripColumns};
  for (size_t index = 0; index < layer.groups.size(); ++index) {
    const Group group = layer.groups[index];
    const bool is_last = index + 1 == layer.groups.size(), reports = group.cut != Group::kNoCut;
    Upcoming upcoming(panels, is_last ? strip.end : strip.begin,
                      layer.groups[is_last ? 0 : index + 1], rows);
    const Codes codes(arena, group, rows);
    const int64_t words = ceil_div(group.count, kWordInputs);
    const uint32_t* weights[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = panels.at(strip.begin + v * kLanes, group.begin / kWordInputs);
    }
    Dots sums[1][kVectors] = {};
    dot_tile({codes.ones, 0}, weights, words, sums);
    Floats minus_sums[kVectors];
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) minus_sums[v] = -__builtin_convertvector(sums[0][v], Floats);
    if (reports) results.choose(group.cut);

    for (int64_t first = 0; first < rows; first += kTileRows) {
      upcoming.fetch();
      if (reports) results.expect(first, std::min(first + kTileRows, rows));
      Dots dots[kTileRows][kVectors] = {};
      dot_tile(codes.words.from(first), weights, words, dots);
      S4EXT_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const int64_t row = first + r;
        const auto [step, zero] = codes.codings[row];
        Floats total[kVectors];
        S4EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          total[v] = fma(splat(zero), minus_sums[v], __builtin_convertvector(dots[r][v], Floats));
          total[v] = group.begin == 0 ? total[v] * step
                                      : fma(total[v], splat(step),
                                            load_vector<Floats>(totals.row(row) + v * kLanes));
        }
        if (group.is_built_on) {
          S4EXT_UNROLL
          for (int v = 0; v < kVectors; ++v) store_vector(totals.row(row) + v * kLanes, total[v]);
        }
        if (reports && row < rows) results.write(row, total);
      }
    }
  }
}

template <int kVectors = kTileVectors, class... Arguments>
S4EXT_INLINE void with_vectors(int64_t vectors, const Arguments&... arguments) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return with_vectors<kVectors - 1>(vectors, arguments...);
  }
  multiply_codes<kVectors>(arguments...);
}

inline void multiply_int8(const Int8Layer& layer, void* scratch, int64_t rows, int64_t begin,
                          int64_t end, const Int8Outputs& to) {
  while (begin < end) {
    const int64_t vectors = strip_vectors(end - begin);
    const Columns strip = {begin, std::min(end, begin + vectors * kLanes)};
    with_vectors(vectors, layer, scratch, rows, strip, to);
    begin = strip.end;
  }
}

}  // namespace
}  // namespace s4ext::cpu
