// Included first by each isa_*.cpp, before it turns its instruction set on.
//
// The library headers must be parsed for the baseline CPU: their inline functions are merged across
// files, and a copy compiled for AVX-512 could be the one that survives. For the same reason all
// code after S4EXT_TARGET lives in anonymous namespaces.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "cpu/dispatch.h"
#include "cpu/int8/contract.h"
#include "cpu/panels.h"

#define S4EXT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define S4EXT_TARGET(features) \
  S4EXT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define S4EXT_TARGET_END S4EXT_PRAGMA(clang attribute pop)
#else
#define S4EXT_TARGET(features) S4EXT_PRAGMA(GCC target(features))
#define S4EXT_TARGET_END
#endif

#define S4EXT_INLINE inline __attribute__((always_inline))
#define S4EXT_VISITOR(...) [&](__VA_ARGS__) __attribute__((always_inline))
#define S4EXT_UNROLL _Pragma("GCC unroll 16")

namespace s4ext::cpu {

enum class Bf16 : uint16_t {};

}  // namespace s4ext::cpu
