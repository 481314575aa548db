// The int8 kernels, for the instruction set whose simd_*.h was included before this file.
#pragma once

// Each of these builds on those before it.
// clang-format off
#include "cpu/functions.h"
#include "cpu/product.h"
#include "cpu/workers.h"
#include "cpu/pack.h"
#include "cpu/norm.h"
#include "cpu/int8/dot.h"
#include "cpu/int8/quantise.h"
#include "cpu/int8/gelu.h"
#include "cpu/int8/multiply.h"
#include "cpu/int8/pack.h"
// clang-format on

namespace s4ext::cpu {
namespace {

constexpr Int8Kernels kInt8Kernels = {pack_int8, scratch_bytes, quantise, multiply_int8};

}  // namespace
}  // namespace s4ext::cpu
