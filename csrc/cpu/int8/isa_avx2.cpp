// The int8 kernels for AVX2. They also serve AVX-512 without VNNI.
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma")
#define S4EXT_AVX2
#include "cpu/simd_narrow.h"

#include "cpu/int8/all_kernels.h"

namespace s4ext::cpu {
constinit const Int8Kernels kAvx2Int8 = kInt8Kernels;
}
S4EXT_TARGET_END
