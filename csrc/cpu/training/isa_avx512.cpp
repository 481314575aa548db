// The training kernels for AVX-512.
#include "cpu/prelude.h"
#include "cpu/training/contract.h"

S4EXT_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/simd_avx512.h"

#include "cpu/training/all_kernels.h"

namespace s4ext::cpu {
constinit const TrainingKernels kAvx512Training = kTraining;
}
S4EXT_TARGET_END
