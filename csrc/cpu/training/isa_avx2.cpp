// The training kernels for AVX2 with fused multiply-add.
#include "cpu/prelude.h"
#include "cpu/training/contract.h"

S4EXT_TARGET("avx2,fma")
#define S4EXT_AVX2
#include "cpu/simd_narrow.h"

#include "cpu/training/all_kernels.h"

namespace s4ext::cpu {
constinit const TrainingKernels kAvx2Training = kTraining;
}
S4EXT_TARGET_END
