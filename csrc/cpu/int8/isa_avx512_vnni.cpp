// The int8 kernels for AVX-512 with VNNI's dot product.
#include "cpu/prelude.h"

S4EXT_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "cpu/simd_avx512.h"

#include "cpu/int8/all_kernels.h"

namespace s4ext::cpu {
constinit const Int8Kernels kAvx512VnniInt8 = kInt8Kernels;
}
S4EXT_TARGET_END
