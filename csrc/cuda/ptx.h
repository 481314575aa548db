// All inline PTX, and every access to memory or to another thread that the kernels make.
// The tests' emulator replaces this one header and compiles the rest unchanged.
//
// Shared memory is addressed in bytes. Global accesses are aligned to their size.
#pragma once

#include <cuda_runtime.h>

#include "cuda/types.h"

#define S4EXT_DEVICE __device__ __forceinline__

namespace s4ext::cuda {

S4EXT_DEVICE unsigned thread_index() { return threadIdx.x; }
S4EXT_DEVICE unsigned block_index() { return blockIdx.x; }
S4EXT_DEVICE unsigned block_threads() { return blockDim.x; }

// Hides where a value comes from. What follows from it is then computed in place, where the
// compiler would hoist it out of the main loop and run out of registers.
template <class Int>
S4EXT_DEVICE Int pinned(Int value) {
  asm volatile("" : "+r"(value));
  return value;
}

S4EXT_DEVICE void block_barrier() { __syncthreads(); }
S4EXT_DEVICE void warp_barrier() { __syncwarp(); }
S4EXT_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

S4EXT_DEVICE Element load_global_element(const Element* from) { return __ldg(from); }
S4EXT_DEVICE void store_global_element(Element* to, Element value) { *to = value; }

S4EXT_DEVICE uint32_t load_global_word(const void* from) {
  return __ldg(static_cast<const uint32_t*>(from));
}

S4EXT_DEVICE Vector load_global(const void* from) {
  const uint4 value = __ldg(static_cast<const uint4*>(from));
  return {{value.x, value.y, value.z, value.w}};
}

S4EXT_DEVICE void store_global(void* to, const Vector& value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(value.word[0]), "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3]));
}

S4EXT_DEVICE void store_global_word(void* to, uint32_t value) {
  asm volatile("st.global.b32 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "r"(value));
}

S4EXT_DEVICE void store_global_words(void* to, uint32_t first, uint32_t second) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "r"(first),
               "r"(second));
}

S4EXT_DEVICE Shared shared_memory() {
  extern __shared__ __align__(128) unsigned char memory[];
  return static_cast<Shared>(__cvta_generic_to_shared(memory));
}

S4EXT_DEVICE Vector load_shared(Shared from) {
  Vector value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "r"(from)
               : "memory");
  return value;
}

S4EXT_DEVICE void store_shared(Shared to, const Vector& value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(value.word[0]),
               "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3])
               : "memory");
}

S4EXT_DEVICE uint32_t load_shared_word(Shared from) {
  uint32_t value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  return value;
}

S4EXT_DEVICE void store_shared_word(Shared to, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(value) : "memory");
}

S4EXT_DEVICE Element load_shared_element(Shared from) {
  Element value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(value) : "r"(from) : "memory");
  return value;
}

S4EXT_DEVICE void store_shared_element(Shared to, Element value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "h"(value) : "memory");
}

// Starts to fill 16 bytes: the first `bytes` from global memory, the rest with zeros.
S4EXT_DEVICE void copy_async(Shared to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
               "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

// Closes a group of this thread's copies.
S4EXT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest `Pending` groups have landed.
template <int Pending>
S4EXT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads four 8x8 matrices. Lane l names row l % 8 of matrix l / 8.
S4EXT_DEVICE Fragment load_matrices(Shared row) {
  Fragment value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "r"(row)
               : "memory");
  return value;
}

S4EXT_DEVICE Fragment load_matrices_transposed(Shared row) {
  Fragment value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "r"(row)
               : "memory");
  return value;
}

S4EXT_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

S4EXT_DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

S4EXT_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

S4EXT_DEVICE float fast_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

S4EXT_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// Digit i of `choice` says which of the eight bytes becomes byte i.
S4EXT_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

S4EXT_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
S4EXT_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }

// The two element types. `pack` rounds to nearest; `mma` is c[16, 8] += a[16, 16] b[16, 8].
struct Bf16 {
  static S4EXT_DEVICE float widen(Element value) { return float_of(uint32_t{value} << 16); }
  static S4EXT_DEVICE float widen_high(uint32_t word) { return float_of(word & 0xffff0000u); }

  static S4EXT_DEVICE uint32_t pack(float low, float high) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }

  static S4EXT_DEVICE void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1));
  }
};

struct Fp16 {
  static S4EXT_DEVICE float widen(Element value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  }

  static S4EXT_DEVICE float widen_high(uint32_t word) { return widen(Element(word >> 16)); }

  static S4EXT_DEVICE uint32_t pack(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }

  static S4EXT_DEVICE void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1));
  }
};

// c[16, 8] + a[16, 32] b[32, 8], from int8 to int32. A word of a or b holds four inputs.
S4EXT_DEVICE Vector mma_int8(const Vector& c, const Fragment& a, uint32_t b0, uint32_t b1) {
  Vector d;
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
      : "=r"(d.word[0]), "=r"(d.word[1]), "=r"(d.word[2]), "=r"(d.word[3])
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1),
        "r"(c.word[0]), "r"(c.word[1]), "r"(c.word[2]), "r"(c.word[3]));
  return d;
}

}  // namespace s4ext::cuda
