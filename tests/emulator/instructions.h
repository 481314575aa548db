// The warp-wide instructions, and the 16-bit number formats.
#pragma once

#include <bit>

#include "simt.h"

namespace simt {

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
inline float from_fp16(uint16_t bits) { return float(std::bit_cast<_Float16>(bits)); }
inline uint16_t to_fp16(float value) { return std::bit_cast<uint16_t>(_Float16(value)); }

inline uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void warp_barrier(Site site);
float shuffle_xor(float value, int mask, Site site);
void ldmatrix(uint32_t (&to)[4], uint32_t row, bool transposed, Site site);
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bf16, Site site);
void mma_int8(uint32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site);

}  // namespace simt
