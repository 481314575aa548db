// The kernels of cpu/isa_avx512_bf16.cpp with their three bf16 instructions done in software, so
// that a CPU with plain AVX-512 can test them.
#include <stdexcept>

#include "bindings/devices.h"
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")

namespace {

typedef uint32_t Pairs __attribute__((vector_size(64)));

S4EXT_INLINE __m256i round_16(__m512 values) {
  const auto bits = (Pairs)values;
  const Pairs nearest = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return _mm512_cvtepi32_epi16((__m512i)(nearest >> 16));
}

S4EXT_INLINE __m512i round_32(__m512 high, __m512 low) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(round_16(low)), round_16(high), 1);
}

// As in Intel's definition, the second value of each pair is added first.
S4EXT_INLINE __m512 dot(__m512 sum, Pairs a, Pairs b) {
  sum = _mm512_fmadd_ps((__m512)(a & 0xffff0000), (__m512)(b & 0xffff0000), sum);
  return _mm512_fmadd_ps((__m512)(a << 16), (__m512)(b << 16), sum);
}

}  // namespace

#define _mm512_cvtneps_pbh round_16
#define _mm512_cvtne2ps_pbh round_32
#define _mm512_dpbf16_ps(sum, a, b) dot(sum, (Pairs)(a), (Pairs)(b))

#define S4EXT_BF16_DOT
#include "cpu/simd_avx512.h"
#include "cpu/simd_bf16_dot.h"

#include "cpu/all_kernels.h"

const s4ext::cpu::Int8Kernels& s4ext::cpu::active_int8_kernels() {
  throw std::invalid_argument("these kernels take no int8 layers");
}

namespace s4ext::bindings {

Target target_for(const torch::stable::Tensor&, DType dtype) {
  if (dtype != DType::bf16) throw std::invalid_argument("these kernels take bfloat16");
  return {cpu::kKernels<cpu::Bf16>.kernels};
}

}  // namespace s4ext::bindings
S4EXT_TARGET_END
