// The bf16 kernels for AVX-512 with its bf16 dot product. fp32 has nothing to gain from it.
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#define S4EXT_BF16_DOT
#include "cpu/simd_avx512.h"
#include "cpu/simd_bf16_dot.h"

#include "cpu/all_kernels.h"

namespace s4ext::cpu {
constinit const InstructionSet kAvx512Bf16 = {"avx512_bf16", kKernels<Bf16>, kAvx512Fp32};
}
S4EXT_TARGET_END
