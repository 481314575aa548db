// The operations that differ between instruction sets, for AVX-512.
#pragma once

#define S4EXT_AVX512

namespace s4ext::cpu {
namespace {
constexpr int kLanes = 16;
constexpr int kTileVectors = 4;  // 6 x 4 sums, 4 weights and an input fill 29 of 32 registers
}  // namespace
}  // namespace s4ext::cpu

#include "cpu/simd.h"

namespace s4ext::cpu {
namespace {

S4EXT_INLINE __mmask16 lane_mask(int count) { return static_cast<__mmask16>((1u << count) - 1); }

S4EXT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// Both return `b` if it is NaN.
S4EXT_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
S4EXT_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

S4EXT_INLINE Floats load(const float* from, int count) {
  return _mm512_maskz_loadu_ps(lane_mask(count), from);
}

S4EXT_INLINE Floats load(const Bf16* from, int count) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lane_mask(count), from))
                  << 16);
}

S4EXT_INLINE void store(float* to, Floats v, int count) {
  _mm512_mask_storeu_ps(to, lane_mask(count), v);
}

S4EXT_INLINE void store(Bf16* to, Floats v, int count) {
#ifdef S4EXT_BF16_DOT
  const auto rounded = (__m256i)_mm512_cvtneps_pbh(v);
#else
  const auto rounded = _mm512_cvtepi32_epi16((__m512i)round_to_bf16(v));
#endif
  _mm256_mask_storeu_epi16(to, lane_mask(count), rounded);
}

// table[index % 32] for a table of 32.
S4EXT_INLINE Floats look_up(const float* table, Ints index) {
  return _mm512_permutex2var_ps(_mm512_loadu_ps(table), (__m512i)index,
                                _mm512_loadu_ps(table + kLanes));
}

}  // namespace
}  // namespace s4ext::cpu
