// The exact dot product of unsigned codes and signed weights, for each instruction set.
//
// A lane of weights is a word of four. Without VNNI that word is widened into kParts, and codes are
// stored wide: AVX2's own product of bytes would saturate.
#pragma once

namespace s4ext::cpu {
namespace {

constexpr int kBlockVectors = 4;  // `store_codes` takes so many, and rounds and clamps them
constexpr int kBlockInputs = kBlockVectors * kLanes;
using Block = Floats[kBlockVectors];

#if defined(S4EXT_AVX512)
constexpr int kParts = 1;
using Dots = Ints;

S4EXT_INLINE Words part_of(Words weights, int) { return weights; }

// With the intrinsic, GCC copies each sum to another register and back.
S4EXT_INLINE Dots add_dot(Dots sum, Words codes, Words weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
  return sum;
}

S4EXT_INLINE void store_codes(uint32_t* to, const Block& block) {
  const auto halves = S4EXT_VISITOR(int v) {
    return _mm512_packs_epi32(_mm512_cvtps_epi32(block[v]), _mm512_cvtps_epi32(block[v + 1]));
  };
  const Ints lane = lane_numbers(kAllLanes), order = lane % 4 * 4 + lane / 4;
  const __m512i bytes = _mm512_packus_epi16(halves(0), halves(2));
  store_vector(to, _mm512_permutexvar_epi32((__m512i)order, bytes));
}

#elif defined(S4EXT_AVX2)
// Eight words of four codes.
S4EXT_INLINE Words to_bytes(const Block& block) {
  const auto halves = S4EXT_VISITOR(int v) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(block[v]), _mm256_cvtps_epi32(block[v + 1]));
  };
  return (Words)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(halves(0), halves(2)),
                                            _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

using Dots = Ints;

#ifdef S4EXT_AVX_VNNI
constexpr int kParts = 1;

S4EXT_INLINE Words part_of(Words weights, int) { return weights; }

S4EXT_INLINE Dots add_dot(Dots sum, Words codes, Words weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(weights));
  return sum;
}

S4EXT_INLINE void store_codes(uint32_t* to, const Block& block) {
  store_vector(to, to_bytes(block));
}
#else
constexpr int kParts = 2;  // a word's even inputs and its odd ones, in 16 bits

S4EXT_INLINE Words part_of(Words weights, int part) {
  return (Words)_mm256_srai_epi16(_mm256_slli_epi16((__m256i)weights, part ? 0 : 8), 8);
}

S4EXT_INLINE Dots add_dot(Dots sum, Words codes, Words weights) {
  const auto pairs = (Ints)_mm256_madd_epi16((__m256i)codes, (__m256i)weights);
  // Or the compiler would regroup the additions, and run out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(pairs));
  return sum;
}

S4EXT_INLINE void store_codes(uint32_t* to, const Block& block) {
  const Words bytes = to_bytes(block), even = bytes & 0xff00ff, odd = bytes >> 8 & 0xff00ff;
  store_vector(to, zip<0>(even, odd, kAllLanes));
  store_vector(to + kLanes, zip<kLanes / 2>(even, odd, kAllLanes));
}
#endif

#else
constexpr int kParts = 4;  // as floats, which hold a group's sums exactly
using Dots = Floats;

S4EXT_INLINE Words part_of(Words weights, int part) {
  return (Words) __builtin_convertvector((Ints)(weights << (24 - 8 * part)) >> 24, Floats);
}

S4EXT_INLINE Dots add_dot(Dots sum, Words codes, Words weights) {
  return fma((Floats)codes, (Floats)weights, sum);
}

S4EXT_INLINE void store_codes(uint32_t* to, const Block& block) {
  for (int v = 0; v < kBlockVectors; ++v) {
    store_vector(to + v * kLanes, min(max(block[v], Floats{}), splat(255)) + kRounder - kRounder);
  }
}
#endif

static_assert(std::max(kRowGroup, kCutGroup) * 255 * 127 < 1 << 24);

// The words that hold so many codes.
constexpr int64_t code_words(int64_t inputs) { return ceil_div(inputs, kWordInputs) * kParts; }

}  // namespace
}  // namespace s4ext::cpu
