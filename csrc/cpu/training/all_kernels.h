// Every training kernel, for the instruction set whose simd_*.h was included before this file.
#pragma once

// Each of these builds on those before it.
// clang-format off
#include "cpu/functions.h"
#include "cpu/product.h"
#include "cpu/workers.h"
#include "cpu/pack.h"
#include "cpu/norm.h"
#include "cpu/head.h"
#include "cpu/training/rows.h"
#include "cpu/training/items.h"
#include "cpu/training/outer.h"
#include "cpu/training/layers.h"
#include "cpu/training/normed.h"
#include "cpu/training/activations.h"
#include "cpu/training/dense.h"
#include "cpu/training/patches.h"
#include "cpu/training/batch_normed.h"
#include "cpu/training/convolution.h"
#include "cpu/training/channels.h"
#include "cpu/training/heads.h"
#include "cpu/training/branch.h"
#include "cpu/training/newton_schulz.h"
// clang-format on

namespace s4ext::cpu {
namespace {

constexpr TrainingKernels kTraining = {kDense, kConvolution, kBranch<Channels>, kBranch<Heads>,
                                       newton_schulz};

}  // namespace
}  // namespace s4ext::cpu
