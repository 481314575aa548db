// What AVX-512's bf16 dot product adds: operands stay bf16, two to a word.
#pragma once

namespace s4ext::cpu {
namespace {

S4EXT_INLINE Floats dot_pairs(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

S4EXT_INLINE __mmask32 pair_mask(int64_t count) {
  return static_cast<__mmask32>((uint64_t{1} << count) - 1);
}

// Up to 2 * kLanes consecutive values, unconverted.
S4EXT_INLINE Words load_pairs(const Bf16* from, int64_t remaining) {
  return (Words)_mm512_maskz_loadu_epi16(pair_mask(std::min<int64_t>(remaining, 2 * kLanes)), from);
}

// The same from fp32, rounded.
S4EXT_INLINE Words load_pairs(const float* from, int64_t remaining) {
  const Floats high =
      remaining > kLanes ? load(from + kLanes, lanes_within(remaining - kLanes)) : Floats{};
  return (Words)_mm512_cvtne2ps_pbh(high, load(from, lanes_within(remaining)));
}

// Pairs the bf16 values of `a` with those of `b`, from value `kFrom` on.
template <int kFrom>
S4EXT_INLINE Words zip_halves(Words a, Words b) {
  const Ints order = (lane_numbers(kAllLanes) + kFrom) * 0x10001 + (2 * kLanes << 16);
  return (Words)_mm512_permutex2var_epi16((__m512i)a, (__m512i)order, (__m512i)b);
}

// The first `count` values of `low` then `high`, rounded.
S4EXT_INLINE void store_pairs(Bf16* to, Floats low, Floats high, int count) {
  _mm512_mask_storeu_epi16(to, pair_mask(count), (__m512i)_mm512_cvtne2ps_pbh(high, low));
}

// The same, with `even` and `odd` taking turns.
S4EXT_INLINE void store_interleaved(Bf16* to, Floats even, Floats odd, int count) {
  const Ints order = lane_numbers(kAllLanes) * 0x10001 + (kLanes << 16);
  const auto halves = (__m512i)_mm512_cvtne2ps_pbh(odd, even);
  _mm512_mask_storeu_epi16(to, pair_mask(count), _mm512_permutexvar_epi16((__m512i)order, halves));
}

}  // namespace
}  // namespace s4ext::cpu
