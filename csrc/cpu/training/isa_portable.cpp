// The training kernels on the compiler's own vectors, for any CPU.
#include "cpu/prelude.h"
#include "cpu/training/contract.h"

#include "cpu/simd_narrow.h"

#include "cpu/training/all_kernels.h"

namespace s4ext::cpu {
constinit const TrainingKernels kPortableTraining = kTraining;
}
