// Stands in for csrc/cuda/ptx.h. The extra last arguments tell the emulator who is calling.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "cuda/types.h"
#include "instructions.h"
#include "memory.h"

#define S4EXT_DEVICE inline
#define S4EXT_CALLER simt::Site site = simt::Site::current()

namespace s4ext::cuda {

inline unsigned thread_index() { return simt::thread.index; }
inline unsigned block_threads() { return simt::thread.block_size; }

inline unsigned block_index() { return simt::thread.block; }

template <class Int>
Int pinned(Int value) {
  return value;
}

inline void block_barrier(S4EXT_CALLER) { simt::block_barrier(site); }
inline void warp_barrier(S4EXT_CALLER) { simt::warp_barrier(site); }

inline float shuffle_xor(float value, int mask, S4EXT_CALLER) {
  return simt::shuffle_xor(value, mask, site);
}

inline Element load_global_element(const Element* from, S4EXT_CALLER) {
  Element value;
  simt::read_global(&value, from, sizeof(value), site);
  return value;
}

inline void store_global_element(Element* to, Element value, S4EXT_CALLER) {
  simt::write_global(to, &value, sizeof(value), site);
}

inline uint32_t load_global_word(const void* from, S4EXT_CALLER) {
  uint32_t value;
  simt::read_global(&value, from, sizeof(value), site);
  return value;
}

inline Vector load_global(const void* from, S4EXT_CALLER) {
  Vector value;
  simt::read_global(&value, from, sizeof(value), site);
  return value;
}

inline void store_global(void* to, const Vector& value, S4EXT_CALLER) {
  simt::write_global(to, &value, sizeof(value), site);
}

inline void store_global_word(void* to, uint32_t value, S4EXT_CALLER) {
  simt::write_global(to, &value, sizeof(value), site);
}

inline void store_global_words(void* to, uint32_t first, uint32_t second, S4EXT_CALLER) {
  const uint32_t words[] = {first, second};
  simt::write_global(to, words, sizeof(words), site);
}

inline Shared shared_memory() { return simt::kSharedBase; }

inline Vector load_shared(Shared from, S4EXT_CALLER) {
  Vector value;
  simt::read_shared(&value, from, sizeof(value), site);
  return value;
}

inline void store_shared(Shared to, const Vector& value, S4EXT_CALLER) {
  simt::write_shared(to, &value, sizeof(value), site);
}

inline uint32_t load_shared_word(Shared from, S4EXT_CALLER) {
  uint32_t value;
  simt::read_shared(&value, from, sizeof(value), site);
  return value;
}

inline void store_shared_word(Shared to, uint32_t value, S4EXT_CALLER) {
  simt::write_shared(to, &value, sizeof(value), site);
}

inline Element load_shared_element(Shared from, S4EXT_CALLER) {
  Element value;
  simt::read_shared(&value, from, sizeof(value), site);
  return value;
}

inline void store_shared_element(Shared to, Element value, S4EXT_CALLER) {
  simt::write_shared(to, &value, sizeof(value), site);
}

inline void copy_async(Shared to, const void* from, int bytes, S4EXT_CALLER) {
  simt::copy_async(to, from, bytes, site);
}

inline void commit_copies() { simt::commit_copies(); }

template <int Pending>
void wait_for_copies(S4EXT_CALLER) {
  simt::wait_for_copies(Pending, site);
}

inline Fragment load_matrices(Shared row, S4EXT_CALLER) {
  Fragment value;
  simt::ldmatrix(value.word, row, false, site);
  return value;
}

inline Fragment load_matrices_transposed(Shared row, S4EXT_CALLER) {
  Fragment value;
  simt::ldmatrix(value.word, row, true, site);
  return value;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_rsqrt(float x) { return 1 / sqrtf(x); }

inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}

inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

template <bool IsBf16>
struct ElementType {
  static float widen(Element value) {
    return IsBf16 ? simt::from_bf16(value) : simt::from_fp16(value);
  }

  static float widen_high(uint32_t word) { return widen(word >> 16); }

  static uint32_t pack(float low, float high) {
    constexpr auto round = IsBf16 ? simt::to_bf16 : simt::to_fp16;
    return round(low) | uint32_t{round(high)} << 16;
  }

  static void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1, S4EXT_CALLER) {
    simt::mma(c, a.word, b0, b1, IsBf16, site);
  }
};

struct Bf16 : ElementType<true> {};
struct Fp16 : ElementType<false> {};

inline Vector mma_int8(Vector c, const Fragment& a, uint32_t b0, uint32_t b1, S4EXT_CALLER) {
  simt::mma_int8(c.word, a.word, b0, b1, site);
  return c;
}

}  // namespace s4ext::cuda
