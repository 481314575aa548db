// The int8 kernels for AVX-512 with VNNI, and with the instructions that round to bf16.
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
#define S4EXT_BF16_DOT
#include "cpu/simd_avx512.h"
#include "cpu/simd_bf16_dot.h"

#include "cpu/int8/all_kernels.h"

namespace s4ext::cpu {
constinit const Int8Kernels kAvx512Bf16Int8 = kInt8Kernels;
}
S4EXT_TARGET_END
