// A batch norm with its ReLU, on a few hundred rows of channels at a time.
#pragma once

namespace s4ext::cpu {
namespace {

// Adds each channel's sum and its sum of squares. In double, they lose nothing to a large mean.
inline void add_moments(Operands y, int64_t rows, int64_t channels, double* sums, double* squares) {
  for (int64_t column = 0; column < channels; column += kLanes) {
    // Two chains each hide the latency of the additions.
    const auto sum_rows = S4EXT_VISITOR(const auto& term) {
      Floats even = {}, odd = {};
      int64_t row = 0;
      for (; row + 1 < rows; row += 2) {
        even += term(load(y.row(row) + column, kLanes));
        odd += term(load(y.row(row + 1) + column, kLanes));
      }
      return even + (row < rows ? odd + term(load(y.row(row) + column, kLanes)) : odd);
    };
    const Floats start = load(y.row(rows / 2) + column, kLanes);
    const Floats mean =
        start + sum_rows(S4EXT_VISITOR(Floats v) { return v - start; }) / static_cast<float>(rows);
    const Floats spread = sum_rows(S4EXT_VISITOR(Floats v) { return (v - mean) * (v - mean); });
    for (int lane = 0; lane < lanes_within(channels - column); ++lane) {
      const double sum = double{mean[lane]} * rows;
      sums[column + lane] += sum, squares[column + lane] += spread[lane] + sum * mean[lane];
    }
  }
}

struct BatchNormed {
  int64_t channels;
  Norm norm;
  float *means, *scales;  // of the whole batch; a scale is the reciprocal of the deviation

  void forward(Operands y, int64_t rows, Scratch out) const {
    for_each_column(S4EXT_VISITOR(const Column& own, int64_t column, int lanes) {
      for (int64_t row = 0; row < rows; ++row) {
        fetch_ahead(y, row, column), fetch_ahead(out, row, column);
        const Floats z = own.standardised(y.row(row) + column);
        store(out.row(row) + column, max(Floats{}, fma(z, own.weight, own.bias)), lanes);
      }
    });
  }

  void add_gradients(Operands y, int64_t rows, Input of_out, Sums sums) const {
    for_each_column(S4EXT_VISITOR(const Column& own, int64_t column, int lanes) {
      Floats of_weight = {}, of_bias = {};
      for (int64_t row = 0; row < rows; ++row) {
        fetch_ahead(y, row, column), fetch_ahead(of_out, row, column);
        const Floats z = own.standardised(y.row(row) + column);
        const Floats given = own.through_relu(z, load(of_out.row(row) + column, lanes));
        of_weight += given * z, of_bias += given;
      }
      float *weights = sums.weight.data + column, *biases = sums.bias + column;
      store(weights, load(weights, kLanes) + of_weight, kLanes);
      store(biases, load(biases, kLanes) + of_bias, kLanes);
    });
  }

  // `totals` are its own gradients over the batch, of which a row is this `share`.
  void backward(Operands y, int64_t rows, Input of_out, const LayerGradients& totals, float share,
                Operands of_y) const {
    for_each_column(S4EXT_VISITOR(const Column& own, int64_t column, int lanes) {
      const Floats along = load(totals.weight.data + column, lanes) * -share;
      const Floats plain = load(totals.bias.data + column, lanes) * share;
      const Floats factor = own.weight * own.scale;
      for (int64_t row = 0; row < rows; ++row) {
        fetch_ahead(y, row, column), fetch_ahead(of_out, row, column);
        const Floats z = own.standardised(y.row(row) + column);
        const Floats given = own.through_relu(z, load(of_out.row(row) + column, lanes));
        store(of_y.row(row) + column, fma(z, along, given - plain) * factor, kLanes);
      }
    });
  }

 private:
  struct Column {
    Floats mean, scale, weight, bias;

    S4EXT_INLINE Floats standardised(const Op* y) const { return (load(y, kLanes) - mean) * scale; }
    S4EXT_INLINE Floats through_relu(Floats z, Floats given) const {
      return fma(z, weight, bias) > 0 ? given : Floats{};
    }
  };

  // The hardware's own prefetching does not keep up with a walk down the columns.
  template <class Element>
  static S4EXT_INLINE void fetch_ahead(Matrix<Element> matrix, int64_t row, int64_t column) {
    constexpr int64_t kAhead = 48;
    prefetch(matrix.data, (row + kAhead) * matrix.ld + column);
  }

  template <class Visit>
  S4EXT_INLINE void for_each_column(const Visit& visit) const {
    for_each_vector(
        channels, S4EXT_VISITOR(int64_t column, int lanes) {
          const Column own = {load(means + column, lanes), load(scales + column, lanes),
                              load(static_cast<const float*>(norm.weight) + column, lanes),
                              load(static_cast<const float*>(norm.bias) + column, lanes)};
          visit(own, column, lanes);
        });
  }
};

}  // namespace
}  // namespace s4ext::cpu
