// The int8 kernels for AVX2 with VNNI's dot product.
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma,avxvnni")
#define S4EXT_AVX2
#define S4EXT_AVX_VNNI
#include "cpu/simd_narrow.h"

#include "cpu/int8/all_kernels.h"

namespace s4ext::cpu {
constinit const Int8Kernels kAvxVnniInt8 = kInt8Kernels;
}
S4EXT_TARGET_END
