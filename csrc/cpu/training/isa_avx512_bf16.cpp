// The training kernels for AVX-512 with its bf16 dot product.
#include "cpu/prelude.h"
#include "cpu/training/contract.h"

S4EXT_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#define S4EXT_BF16_DOT
#include "cpu/simd_avx512.h"
#include "cpu/simd_bf16_dot.h"

#include "cpu/training/all_kernels.h"

namespace s4ext::cpu {
constinit const TrainingKernels kAvx512Bf16Training = kTraining;
}
S4EXT_TARGET_END
