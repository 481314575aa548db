// The int8 kernels on the compiler's own vectors, for any CPU.
#include "cpu/prelude.h"

#include "cpu/simd_narrow.h"

#include "cpu/int8/all_kernels.h"

namespace s4ext::cpu {
constinit const Int8Kernels kPortableInt8 = kInt8Kernels;
}
