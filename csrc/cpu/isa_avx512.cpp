// The kernels for AVX-512. They widen bf16 to fp32.
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/simd_avx512.h"

#include "cpu/all_kernels.h"

namespace s4ext::cpu {
constinit const TypedKernels kAvx512Fp32 = kKernels<float>;
constinit const InstructionSet kAvx512 = {"avx512", kKernels<Bf16>, kAvx512Fp32};
}  // namespace s4ext::cpu
S4EXT_TARGET_END
