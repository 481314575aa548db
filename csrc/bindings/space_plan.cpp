// The prefix plan, for Python.
#include "bindings/space_module.h"
#include "space/plan.h"

namespace s4ext::bindings {
namespace {

// The planner recurses once for each step.
constexpr int64_t kMaxSteps = 4096;

void check_steps(const space::StepLists& lists) {
  const auto known = static_cast<int64_t>(lists.sibling_group.size());
  for (int64_t subnet = 0; subnet < lists.subnets; ++subnet) {
    const int32_t* row = lists.steps + subnet * lists.length;
    for (int64_t i = 0; i < lists.length; ++i) {
      const bool is_padding = i > 0 && row[i] == space::kNoStep;
      const bool follows_padding = i > 0 && row[i - 1] == space::kNoStep;
      require(is_padding || (row[i] >= 0 && row[i] < known && !follows_padding), "subnet ", subnet,
              " has the invalid step ", row[i], " at place ", i);
    }
  }
}

py::tuple prefix_plan(const Array<int32_t>& steps, const Array<int32_t>& sibling_group,
                      const Array<bool>& first_token_only) {
  require(sibling_group.ndim() == 1, "sibling_group must be a vector");
  require(steps.ndim() == 2 && has_shape(first_token_only, {steps.shape(0), steps.shape(1)}),
          "steps and first_token_only must be matrices of one shape");
  require(steps.shape(1) >= 1 && steps.shape(1) <= kMaxSteps, "a subnet has 1 to ", kMaxSteps,
          " steps, not ", steps.shape(1));
  const space::StepLists lists{steps.shape(0),
                               steps.shape(1),
                               steps.data(),
                               first_token_only.data(),
                               {sibling_group.data(), static_cast<size_t>(sibling_group.size())}};
  check_steps(lists);
  const space::Plan plan = space::prefix_plan(lists);
  py::list instructions;
  for (const space::Instruction& i : plan.instructions) {
    instructions.append(
        py::make_tuple(i.input, i.steps, i.outputs, i.first_token_only, i.finished, i.frees_input));
  }
  return py::make_tuple(instructions, plan.slots);
}

}  // namespace

void bind_plan(py::module_& module) {
  module.def("prefix_plan", &prefix_plan, py::arg("steps"), py::arg("sibling_group"),
             py::arg("first_token_only"));
}

}  // namespace s4ext::bindings
