// Rows of activations rounded to int8, by the GPU's rule in kernels.h.
//
// A slot holds one group of every row: 128 bytes of codes a row, and a step a row. A cut that ends
// inside a group must not depend on the inputs after it, so that tail has a slot of its own. Only
// the last cut's tail is simply the last group.
#pragma once

#include "cuda/vectors.h"
#include "kernels.h"

namespace s4ext::cuda {

constexpr int kGroup = kSignedGroup;

// Floats near this one are a unit apart, and their low bits are the distance from it. So one
// addition converts either way, where a conversion instruction has a quarter of its rate.
constexpr float kIntegerOrigin = 0x1.8p23f;

struct Codes {
  Element* data = nullptr;  // [slots, rows, kGroup / 2]: two codes are copied as one element
  float* steps = nullptr;   // [slots, rows]
  int64_t rows = 0;         // padded to a vector of steps
  int groups = 0;           // the slot of cut i's tail is groups + i
};

// How a layer's inputs become codes. Of `cuts`, only the depths matter.
struct Coding {
  Codes codes;
  const float* factors = nullptr;
  Cuts cuts;
};

// The elements that hold a slot's first `count` codes, in whole vectors. Zeros pad the last one.
S4EXT_DEVICE int coded_elements(int count) {
  return unsigned(count + 2 * kVector - 1) / (2 * kVector) * kVector;
}

S4EXT_DEVICE void unpack_floats(const Vector& low, const Vector& high, float (&values)[kVector]) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = float_of((i < 4 ? low : high).word[i % 4]);
}

// One group of a row, dealt to `Lanes` neighbouring lanes a vector at a time.
template <int Lanes>
struct GroupShare {
  static constexpr int kVectors = kGroup / (Lanes * kVector);
  float values[kVectors][kVector];

  static S4EXT_DEVICE int column(int v) { return (v * Lanes + lane_index() % Lanes) * kVector; }

  template <class Type>
  S4EXT_DEVICE void set(int v, const Vector& inputs, const float (&factors)[kVector]) {
    unpack<Type>(inputs, values[v]);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[v][i] *= factors[i];
  }

  // Writes the group, and then each tail that ends in it. The whole warp must call this.
  S4EXT_DEVICE void store(const Coding& to, int group, int64_t row, bool exists) {
    const int last = to.cuts.count - 1;
#pragma unroll 1
    for (int cut = last; cut >= 0; --cut) {
      const int count = to.cuts.depth[cut] - group * kGroup;
      if (count <= 0) break;
      if (count < kGroup) keep_first(count);
      if (cut == last || count < kGroup) {
        const int slot = cut == last ? group : to.codes.groups + cut;
        write(to.codes, slot * to.codes.rows + row, exists ? count : 0);
      }
    }
  }

 private:
  S4EXT_DEVICE void keep_first(int count) {
    const int own = count - column(0);
#pragma unroll
    for (int i = 0; i < kVectors * kVector; ++i) {
      if (i / kVector * Lanes * kVector + i % kVector >= own) values[i / kVector][i % kVector] = 0;
    }
  }

  S4EXT_DEVICE void write(const Codes& codes, int64_t index, int count) const {
    float top = kLeastSpan;
#pragma unroll
    for (int i = 0; i < kVectors * kVector; ++i) {
      top = max_or_nan(top, fabsf(values[i / kVector][i % kVector]));
    }
#pragma unroll
    for (int mask = 1; mask < Lanes; mask *= 2) top = max_or_nan(top, shuffle_xor(top, mask));
    // Zero times an infinite top makes the step NaN.
    const float step = fmaf(top, 0, top * (1.0f / 127)), inverse = 1 / step;
    if (column(0) == 0 && count > 0) store_global_word(codes.steps + index, bits_of(step));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto code = [&](int i) { return bits_of(fmaf(values[v][i], inverse, kIntegerOrigin)); };
      const auto pair = [&](int i) { return pick_bytes(code(i), code(i + 1), 0x40); };
      const auto word = [&](int i) { return pick_bytes(pair(i), pair(i + 2), 0x5410); };
      const int element = column(v) / 2;
      if (element < coded_elements(count)) {
        store_global_words(codes.data + index * (kGroup / 2) + element, word(0), word(4));
      }
    }
  }
};

}  // namespace s4ext::cuda
