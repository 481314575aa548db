// The CPU kernels are compiled once for each instruction set. This picks one at run time.
#pragma once

#include <string_view>
#include <vector>

#include "kernels.h"

namespace s4ext::cpu {

struct TypedKernels {
  Kernels kernels;
  // Writes an [outputs, inputs] matrix as panels (panels.h).
  void (*pack)(Rows weight, int64_t outputs, int64_t inputs, void* panels, Context&);
  int panel_pair;  // 2: panels hold pairs of bf16; 1: they hold fp32
};

struct InstructionSet {
  const char* name;
  const TypedKernels &bf16, &fp32;

  const TypedKernels& for_type(DType dtype) const { return dtype == DType::bf16 ? bf16 : fp32; }
};

extern const InstructionSet kPortable, kAvx2, kAvx512, kAvx512Bf16;
extern const TypedKernels kAvx512Fp32;  // serves both AVX-512 sets

// Fastest first.
const std::vector<const InstructionSet*>& supported_instruction_sets();
const InstructionSet& active_instruction_set();
// False if this CPU does not run the named set.
bool select_instruction_set(std::string_view name);

}  // namespace s4ext::cpu
