// Quantises a weight into panels (panels.h), with the values and scales of s4ext/ops/int8.py.
#pragma once

namespace s4ext::cpu {
namespace {

// Writes whole vectors of values, and returns the scale. That is NaN if the row is not finite.
inline float quantise_output(const float* row, const float* smoothing, int64_t inputs, int8_t* to) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const auto smoothed = S4EXT_VISITOR(int64_t input, int lanes) {
    return load(row + input, lanes) * load(smoothing + input, lanes);
  };
  Range range;
  for_each_vector(
      inputs, S4EXT_VISITOR(int64_t input, int lanes) {
        range.add((Ints)magnitude(smoothed(input, lanes)), Words{});
      });
  range.join_lanes();
  const float largest = ((Floats)range.high)[0], scale = largest / 127 + (largest - largest);
  for_each_vector(
      inputs, S4EXT_VISITOR(int64_t input, int lanes) {
        const Floats exact = scale > 0 ? smoothed(input, lanes) / scale : Floats{};
        const Floats rounded = min(max(exact, splat(-127)), splat(127)) + kRounder;
        store_vector(to + input, __builtin_convertvector((Ints)rounded, Bytes));
      });
  return scale;
}

inline void pack_int8(Rows weight, int64_t outputs, int64_t inputs, const float* smoothing,
                      void* panels, Context& context) {
  const int64_t depth = int8_panel_depth(inputs), ld = depth * kPanelWidth;
  const int64_t padded = round_up(inputs, kSummedInputs);
  float* factors = static_cast<float*>(panels);
  for (int64_t input = 0; input < ld; ++input) {
    factors[input] = input < inputs ? 1 / smoothing[input] : 0;
  }
  for_each_item(
      context, outputs, kPanelWidth,
      [&](Arena& arena) { return arena.matrix<int8_t>(kPanelWidth, padded); },
      [&](Matrix<int8_t> values, int64_t first, int64_t count) {
        float* panel = factors + (1 + first / kPanelWidth) * ld;
        std::fill_n(panel, ld, 0);
        for (int64_t output = 0; output < count; ++output) {
          int8_t* row = values.row(output);
          std::fill(row + inputs, row + padded, 0);
          panel[output] =
              quantise_output(matrix_of<float>(weight).row(first + output), smoothing, inputs, row);
          int32_t sum = 0;
          for (int64_t word = depth - 1, input = 0; input < inputs; input += kSummedInputs) {
            for (int64_t i = 0; i < kSummedInputs; ++i) sum += row[input + i];
            std::memcpy(panel + word-- * kPanelWidth + output, &sum, sizeof sum);
          }
        }
        // Words move as the floats do.
        pack_rows(matrix_of<float>(Rows{values.data, values.ld / kWordInputs}), count,
                  ceil_div(inputs, kWordInputs), Panels<float>{panel + kPanelWidth, ld});
      });
}

}  // namespace
}  // namespace s4ext::cpu
