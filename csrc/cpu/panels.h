// The layout of a packed weight: [panel][word][kPanelWidth outputs][pair of inputs].
//
// A word is 32 bits: one fp32 input, or two bf16 inputs for the bf16 dot product. A slice of the
// matrix is a prefix of the panels and a prefix of each panel's words, so one packed copy serves
// every subnet. Padding is zero.
#pragma once

#include "kernels.h"

namespace s4ext::cpu {

constexpr int64_t panel_count(int64_t outputs) { return ceil_div(outputs, kPanelWidth); }

// An odd number of words keeps neighbouring panels out of each other's cache sets.
constexpr int64_t panel_depth(int64_t inputs, int pair) { return ceil_div(inputs, pair) | 1; }

// The elements from one panel to the next.
constexpr int64_t panel_ld(int64_t inputs, int pair) {
  return panel_depth(inputs, pair) * kPanelWidth * pair;
}

// In int8 a word is four inputs. A panel then starts with a word of scales, and ends with running
// sums of its weights: the last word sums kSummedInputs, the one before it twice as many, and so
// on. A panel's room before the first holds the factors.
constexpr int kWordInputs = 4;
constexpr int64_t kSummedInputs = 64;

constexpr int64_t int8_panel_depth(int64_t inputs) {
  return (1 + ceil_div(inputs, kWordInputs) + ceil_div(inputs, kSummedInputs)) | 1;
}

}  // namespace s4ext::cpu
