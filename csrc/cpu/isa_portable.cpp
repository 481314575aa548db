// The kernels on the compiler's own vectors, for any CPU.
#include "cpu/prelude.h"

#include "cpu/simd_narrow.h"

#include "cpu/all_kernels.h"

namespace s4ext::cpu {
constinit const InstructionSet kPortable = {"portable", kKernels<Bf16>, kKernels<float>};
}
