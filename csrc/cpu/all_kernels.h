// Every kernel, for the instruction set whose simd_*.h was included before this file.
#pragma once

// Each of these builds on those before it.
// clang-format off
#include "cpu/functions.h"
#include "cpu/product.h"
#include "cpu/workers.h"
#include "cpu/pack.h"
#include "cpu/norm.h"
#include "cpu/dense.h"
#include "cpu/linear.h"
#include "cpu/elementwise.h"
#include "cpu/output_layers.h"
#include "cpu/mlp.h"
#include "cpu/relative.h"
#include "cpu/head.h"
#include "cpu/projections.h"
#include "cpu/windows.h"
#include "cpu/attention.h"
#include "cpu/attend.h"
#include "cpu/depthwise.h"
#include "cpu/merge.h"
// clang-format on

namespace s4ext::cpu {
namespace {

template <class T>
constexpr TypedKernels kKernels = {
    {linear<T>, norm<T>, mlp<T>, attention<T>, attend<T>, depthwise<T>, elementwise<T>, merge<T>},
    pack_weight<T>,
    kPair<Operand<T>>};

}  // namespace
}  // namespace s4ext::cpu
