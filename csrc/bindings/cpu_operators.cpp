// Operators that only the CPU has: packing a weight, and choosing the instruction set.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "bindings/arguments.h"
#include "cpu/dispatch.h"
#include "cpu/int8/contract.h"
#include "cpu/panels.h"

namespace s4ext::bindings {
namespace {

Tensor pack(Tensor weight) {
  Call call(weight);
  const Rows rows = call.matrix("weight", view_of(weight), 0, 0);
  const int64_t outputs = checked_size("the rows of weight", weight.size(0));
  const int64_t inputs = checked_size("the columns of weight", weight.size(1));
  const cpu::TypedKernels& typed = cpu::active_instruction_set().for_type(call.dtype());
  const int pair = typed.panel_pair;
  Tensor panels = torch::stable::new_empty(
      weight, {cpu::panel_count(outputs), cpu::panel_depth(inputs, pair), kPanelWidth, pair},
      panel_type(pair));
  typed.pack(rows, outputs, inputs, panels.mutable_data_ptr(), call);
  return panels;
}

Tensor pack_int8(Tensor weight, Tensor smoothing) {
  Call call(weight);
  require(call.dtype() == DType::fp32, "int8 is packed from float32");
  const Rows rows = call.matrix("weight", view_of(weight), 0, 0);
  const int64_t outputs = checked_size("the rows of weight", weight.size(0));
  const int64_t inputs = checked_size("the columns of weight", weight.size(1));
  const auto* by = static_cast<const float*>(call.vector("smoothing", view_of(smoothing), inputs));
  Tensor panels = torch::stable::new_empty(
      weight,
      {1 + cpu::panel_count(outputs), cpu::int8_panel_depth(inputs), kPanelWidth, cpu::kWordInputs},
      ScalarType::Char);
  cpu::active_int8_kernels().pack(rows, outputs, inputs, by, panels.mutable_data_ptr(), call);
  return panels;
}

std::string instruction_sets() {
  std::string names;
  for (const cpu::InstructionSet* set : cpu::supported_instruction_sets()) {
    names.append(names.empty() ? "" : " ").append(set->name);
  }
  return names;
}

std::string instruction_set() { return cpu::active_instruction_set().name; }

void select_instruction_set(std::string name) {
  require(cpu::select_instruction_set(name), "this CPU runs the instruction sets ",
          instruction_sets(), ", not ", name);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(s4ext, library) {
  library.def("pack(Tensor weight) -> Tensor");
  library.def("pack_int8(Tensor weight, Tensor smoothing) -> Tensor");
  library.def("instruction_sets() -> str");
  library.def("instruction_set() -> str");
  library.def("select_instruction_set(str name) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(s4ext, CPU, library) {
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("pack_int8", TORCH_BOX(&pack_int8));
}

STABLE_TORCH_LIBRARY_IMPL(s4ext, CompositeExplicitAutograd, library) {
  library.impl("instruction_sets", TORCH_BOX(&instruction_sets));
  library.impl("instruction_set", TORCH_BOX(&instruction_set));
  library.impl("select_instruction_set", TORCH_BOX(&select_instruction_set));
}

}  // namespace s4ext::bindings
