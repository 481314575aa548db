// What AVX-512's bf16 dot product adds: operands stay bf16, two to a word.
#pragma once

namespace s4ext::cpu {
namespace {

S4EXT_INLINE Floats dot_pairs(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

// Up to 2 * kLanes consecutive values, unconverted.
S4EXT_INLINE Words load_pairs(const Bf16* from, int64_t remaining) {
  const int64_t count = remaining < 2 * kLanes ? remaining : 2 * kLanes;
  return (Words)_mm512_maskz_loadu_epi16(static_cast<__mmask32>((uint64_t{1} << count) - 1), from);
}

// table[index % 16] for a table of 16.
S4EXT_INLINE Floats permute(const float* table, Ints index) {
  return _mm512_permutexvar_ps((__m512i)index, _mm512_loadu_ps(table));
}

}  // namespace
}  // namespace s4ext::cpu
