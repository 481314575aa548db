// Multiplies codes by int8 panels. A strip of columns takes one group at a time through all rows,
// so that those weights stay in the first-level cache.
#pragma once

namespace s4ext::cpu {
namespace {

// Adds the first `words` of a run. It takes two at a time: an odd one out meets codes of 0.
template <int kVectors>
S4EXT_INLINE void add_run(const uint32_t* codes, const uint32_t* (&weights)[kVectors],
                          int64_t words, Dots (&dots)[kTileRows][kVectors]) {
  for (const uint32_t* end = codes + words * kParts; codes < end; codes += 2 * kParts) {
    S4EXT_UNROLL
    for (int part = 0; part < 2 * kParts; ++part) {
      Words w[kVectors];
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        w[v] = part_of(load_vector<Words>(weights[v] + part / kParts * kPanelWidth), part % kParts);
      }
      S4EXT_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Words x = broadcast_word(codes + r * kRunWords + part);
        S4EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) dots[r][v] = add_dot(dots[r][v], x, w[v]);
      }
    }
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] += 2 * kPanelWidth;
  }
}

// Where the running sums reach `input`, rounded down. Word 0 of `panels` follows the scales.
S4EXT_INLINE int64_t word_of_sums(const Panels<uint32_t>& panels, int64_t input) {
  return panels.ld / kPanelWidth - 1 - input / kSummedInputs;
}

// The sum of a group's weights, for the vector of outputs at `column`.
S4EXT_INLINE Floats sum_of_weights(const Panels<uint32_t>& panels, int64_t column,
                                   const Group& group) {
  const auto before = S4EXT_VISITOR(int64_t input) {
    if (input == 0) return Ints{};
    return load_vector<Ints>(panels.at(column, word_of_sums(panels, input)));
  };
  const int64_t end = group.begin + group.count, summed = end / kSummedInputs * kSummedInputs;
  Ints sum = before(summed) - before(group.begin);
  for (int64_t input = summed; input < end; ++input) {
    const auto word = load_vector<Words>(panels.at(column, input / kWordInputs));
    sum += (Ints)(word << (24 - input % kWordInputs * 8)) >> 24;
  }
  return __builtin_convertvector(sum, Floats);
}

// Fetches the weights that come next, a share with each tile. Their scales and sums go first.
class Upcoming {
 public:
  Upcoming(const Panels<uint32_t>& panels, int64_t column, const Group& group, int64_t rows)
      : first_(panels.data),
        index_(column / kPanelWidth * panels.ld + group.begin / kWordInputs * kPanelWidth),
        end_(index_ + ceil_div(group.count, kWordInputs) * kPanelWidth),
        ld_(panels.ld),
        share_(std::min(ceil_div(end_ - index_, ceil_div(rows, kTileRows)), kMostAtOnce)) {
    const int64_t panel = column / kPanelWidth * ld_;
    fetch_word(panel - kPanelWidth);
    fetch_word(panel + word_of_sums(panels, group.begin + group.count) * kPanelWidth);
  }

  S4EXT_INLINE void fetch() {
    for (const int64_t end = std::min(end_, index_ + share_); index_ < end; index_ += kPanelWidth) {
      fetch_word(index_);
    }
  }

 private:
  static constexpr int64_t kMostAtOnce = 16 * kPanelWidth;

  S4EXT_INLINE void fetch_word(int64_t index) const {
    S4EXT_UNROLL
    for (int panel = 0; panel < ceil_div(kStripColumns, kPanelWidth); ++panel) {
      prefetch(first_, index + panel * ld_);
    }
  }

  const uint32_t* first_;
  int64_t index_, end_, ld_, share_;
};

// A strip of the outputs or of the residual.
struct Strip {
  char* data;
  int64_t row_bytes;
  bool is_bf16;
  const int64_t* places;

  Strip(AnyRows rows, int64_t first_row, int64_t column, const int64_t* places)
      : data(static_cast<char*>(const_cast<void*>(rows.data))),
        is_bf16(rows.is_bf16),
        places(places) {
    const int64_t bytes = is_bf16 ? sizeof(Bf16) : sizeof(float);
    row_bytes = rows.ld * bytes;
    if (data) data += first_row * row_bytes + column * bytes;
  }

  template <class Visit>
  S4EXT_INLINE void at(int64_t row, bool fetches, const Visit& visit) const {
    char* start = data + (places ? places[row] : row) * row_bytes;
    const auto typed = S4EXT_VISITOR(auto* values) {
      // The next strip's part of the row, which would else wait on memory.
      if (fetches) prefetch_tile_row(values + kStripColumns);
      visit(values);
    };
    is_bf16 ? typed(reinterpret_cast<Bf16*>(start)) : typed(reinterpret_cast<float*>(start));
  }
};

// Turns one group's dot products, for one strip, into totals and then into a cut's results.
template <int kVectors>
class Finish {
 public:
  Finish(const Int8Layer& layer, const Panels<uint32_t>& panels, const Group& group,
         const Coding* codings, float* totals, Columns strip, const Int8Outputs& to)
      : is_first_(group.begin == 0),
        is_built_on_(group.is_built_on),
        with_gelu_(to.with_gelu),
        fetches_(!to.is_cached),
        codings_(codings),
        totals_(totals),
        out_({group.cut == Group::kNoCut ? nullptr : to.cuts[group.cut].out, to.ld, to.is_bf16},
             to.first_row, strip.begin - to.first_column, to.places),
        residual_(to.residual, 0, strip.begin, to.residual_places) {
    const Panels<float> scales = {const_cast<float*>(layer.layer.int8.scales), panels.ld};
    for (int v = 0; v < kVectors; ++v) {
      minus_sums_[v] = -sum_of_weights(panels, strip.begin + v * kLanes, group);
      scales_[v] = load_vector<Floats>(scales.at(strip.begin + v * kLanes));
    }
    biases_ = {{}, lanes_within(strip.end - strip.begin - (kVectors - 1) * kLanes)};
    if (!layer.layer.bias) return;
    with_type(
        {layer.layer.bias, 0, layer.has_bf16_bias},
        S4EXT_VISITOR(auto bias) { biases_.add(bias.data + strip.begin); });
  }

  S4EXT_INLINE void operator()(int64_t row, const Dots (&dots)[kVectors]) const {
    const auto [step, zero] = codings_[row];
    float* totals = totals_ + row * kStripColumns;
    TileRow<kVectors> sums = biases_;
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats dot = fma(splat(zero), minus_sums_[v], __builtin_convertvector(dots[v], Floats));
      sums.values[v] =
          is_first_ ? dot * step : fma(dot, splat(step), load_vector<Floats>(totals + v * kLanes));
    }
    if (is_built_on_) {
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) store_vector(totals + v * kLanes, sums.values[v]);
    }
    if (!out_.data) return;
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums.values[v] = fma(sums.values[v], scales_[v], biases_.values[v]);
    if (with_gelu_) sums.apply(gelu_);
    if (residual_.data)
      residual_.at(row, fetches_, S4EXT_VISITOR(auto* residual) { sums.add(residual); });
    out_.at(row, fetches_, S4EXT_VISITOR(auto* out) { sums.store_to(out); });
  }

 private:
  bool is_first_, is_built_on_, with_gelu_, fetches_;
  const Coding* codings_;
  float* totals_;
  Strip out_, residual_;
  Floats minus_sums_[kVectors], scales_[kVectors];
  TileRow<kVectors> biases_;
  CoarseGelu gelu_;
};

// A tile's rows are finished between the runs of the next tile, on ports that the dot product
// leaves idle.
template <int kVectors>
__attribute__((noinline)) void multiply_group(const uint32_t* codes, int64_t rows,
                                              const uint32_t* const (&strip)[kVectors],
                                              int64_t words, Upcoming upcoming,
                                              const Finish<kVectors>& finish) {
  constexpr int64_t kRun = kRunInputs / kWordInputs;
  const int64_t rows_per_run = ceil_div(kTileRows, ceil_div(words, kRun));
  Dots waiting[kTileRows][kVectors];
  const Dots(*next)[kVectors] = waiting;
  int64_t finished = 0;
  for (int64_t first = 0; first < rows; first += kTileRows, next = waiting) {
    upcoming.fetch();
    Dots dots[kTileRows][kVectors];
    const uint32_t* weights[kVectors];
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = strip[v];
      S4EXT_UNROLL
      for (int r = 0; r < kTileRows; ++r) dots[r][v] = Dots{};
    }
    for (int64_t left = words; left > 0; left -= kRun, codes += kTileRows * kRunWords) {
      S4EXT_UNROLL
      for (int r = 0; r < kTileRows; ++r)
        __builtin_prefetch(address_of(codes, (kTileRows + r) * kRunWords));
      add_run(codes, weights, std::min(left, kRun), dots);
      for (const int64_t end = std::min(first, finished + rows_per_run); finished < end;)
        finish(finished++, *next++);
    }
    S4EXT_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) waiting[r][v] = dots[r][v];
    }
  }
  while (finished < rows) finish(finished++, *next++);
}

template <int kVectors>
void multiply_codes(const Int8Layer& layer, void* scratch, int64_t rows, Columns strip,
                    const Int8Outputs& to) {
  const Panels<uint32_t> panels = {
      static_cast<uint32_t*>(const_cast<void*>(layer.layer.weight.data)),
      layer.layer.weight.ld / kWordInputs};
  Arena arena(scratch);
  float* totals = take_totals(arena, layer, rows);
  for (const Group& group : layer.groups) {
    const bool is_last = &group == &layer.groups.back();
    const Upcoming upcoming(panels, is_last ? strip.end : strip.begin,
                            is_last ? layer.groups[0] : (&group)[1], rows);
    const Codes codes(arena, group, rows);
    const uint32_t* weights[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = panels.at(strip.begin + v * kLanes, group.begin / kWordInputs);
    }
    multiply_group(codes.words, rows, weights, ceil_div(group.count, kWordInputs), upcoming,
                   Finish<kVectors>(layer, panels, group, codes.codings, totals, strip, to));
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
