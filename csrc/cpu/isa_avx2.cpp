// The kernels for AVX2 with fused multiply-add.
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma")
#define S4EXT_AVX2
#include "cpu/simd_narrow.h"

#include "cpu/all_kernels.h"

namespace s4ext::cpu {
constinit const InstructionSet kAvx2 = {"avx2", kKernels<Bf16>, kKernels<float>};
}
S4EXT_TARGET_END
