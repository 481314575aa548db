// The rows that a layer reads, and both passes through the layer norm that they come from.
#pragma once

namespace s4ext::cpu {
namespace {

struct Normed {
  int64_t width;
  Operands rows;
  float *means, *scales;

  Normed(Arena& arena, int64_t count, int64_t width)
      : width(width),
        rows(arena.matrix<Op>(count, width)),
        means(arena.take<float>(count + kTileRows)),
        scales(arena.take<float>(count + kTileRows)) {}

  void forward(Input x, int64_t count, const Norm& norm) const {
    const Normed own = *this;  // a copy, which no store can change
    const auto *weights = static_cast<const float*>(norm.weight),
               *biases = static_cast<const float*>(norm.bias);
    for (int64_t first = 0; first < count; first += kTileRows) {
      const float* from[kTileRows];
      tile_rows(x, first, count, from);
      Floats mean[kTileRows], scale[kTileRows] = {};
      measure_tile(from, own.width, norm, mean, scale);
      S4EXT_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        own.means[first + r] = mean[r][0], own.scales[first + r] = scale[r][0];
      }
      for_each_vector(
          own.width, S4EXT_VISITOR(int64_t column, int lanes) {
            const Floats weight = load(weights + column, lanes);
            const Floats bias = load(biases + column, lanes);
            S4EXT_UNROLL
            for (int r = 0; r < kTileRows; ++r) {
              const Floats z = (load(from[r] + column, lanes) - mean[r]) * scale[r];
              store(own.rows.row(first + r) + column, fma(z, weight, bias), kLanes);
            }
          });
    }
  }

  // From `of_rows` to `of_x`, plus any `residual`. With z the standardised row and
  // g = weight of_rows, of_x = (g - mean(g) - z mean(g z)) / deviation.
  void backward(Input x, int64_t count, const Norm& norm, Scratch of_rows, Input residual,
                Scratch of_x, Sums sums) const {
    constexpr int kRows = 4;
    int64_t row = 0;
    for (; row + kRows <= count; row += kRows) {
      backward_tile<kRows>(*this, x, row, norm, of_rows, residual, of_x, sums);
    }
    for (; row < count; ++row) backward_tile<1>(*this, x, row, norm, of_rows, residual, of_x, sums);
  }

 private:
  template <int kRows>
  static S4EXT_INLINE void backward_tile(Normed own, Input x, int64_t top, Norm norm,
                                         Scratch of_rows, Input residual, Scratch of_x, Sums sums) {
    const auto* weights = static_cast<const float*>(norm.weight);
    const float share = 1.0f / static_cast<float>(own.width);
    Floats mean[kRows], scale[kRows], plain[kRows] = {}, along[kRows] = {};
    S4EXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      mean[r] = splat(own.means[top + r]), scale[r] = splat(own.scales[top + r]);
    }
    const auto standardised = S4EXT_VISITOR(int r, int64_t column, int lanes) {
      return first_lanes((load(x.row(top + r) + column, lanes) - mean[r]) * scale[r], lanes, 0);
    };
    const auto given = S4EXT_VISITOR(int r, int64_t column, int lanes) {
      return first_lanes(load(of_rows.row(top + r) + column, kLanes), lanes, 0);
    };
    for_each_vector(
        own.width, S4EXT_VISITOR(int64_t column, int lanes) {
          const Floats weight = load(weights + column, lanes);
          Floats of_weight = load(sums.weight.data + column, kLanes);
          Floats of_bias = load(sums.bias + column, kLanes);
          S4EXT_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Floats of_y = given(r, column, lanes),
                         both = of_y * standardised(r, column, lanes);
            of_weight += both, of_bias += of_y;
            plain[r] = fma(of_y, weight, plain[r]), along[r] = fma(both, weight, along[r]);
          }
          store(sums.weight.data + column, of_weight, kLanes);
          store(sums.bias + column, of_bias, kLanes);
        });
    S4EXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      plain[r] = sum_lanes(plain[r]) * share, along[r] = sum_lanes(along[r]) * -share;
    }
    for_each_vector(
        own.width, S4EXT_VISITOR(int64_t column, int lanes) {
          const Floats weight = load(weights + column, lanes);
          S4EXT_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Floats centred = given(r, column, lanes) * weight - plain[r];
            Floats result = fma(standardised(r, column, lanes), along[r], centred) * scale[r];
            if (residual.data) result += load(residual.row(top + r) + column, lanes);
            store(of_x.row(top + r) + column, result, lanes);
          }
        });
  }
};

}  // namespace
}  // namespace s4ext::cpu
