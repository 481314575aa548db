// The prefix plan, for Python.
#include <map>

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

// The fields of Plan in s4ext/evaluation/plan.py. Only the distinct tasks become Python objects.
py::tuple as_arrays(const space::Plan& plan, int64_t subnets) {
  const size_t count = plan.instructions.size();
  size_t siblings = 1;
  for (const auto& each : plan.instructions) siblings = std::max(siblings, each.outputs.size());
  std::map<std::tuple<const std::vector<int32_t>&, bool, bool>, int64_t> numbers;
  py::list tasks;
  Array<int64_t> calls({count, size_t{4}}), outputs({count, siblings}), leaves(subnets);
  std::fill_n(outputs.mutable_data(), outputs.size(), -1);
  std::vector<int64_t> writers(plan.slots, -1);
  int64_t leaf = 0;
  for (size_t i = 0; i < count; ++i) {
    const space::Instruction& call = plan.instructions[i];
    const bool is_last = call.outputs.empty();
    const auto [task, is_new] =
        numbers.try_emplace({call.steps, call.first_token_only, is_last}, numbers.size());
    if (is_new) tasks.append(py::make_tuple(call.steps, call.first_token_only, is_last));
    const int64_t row[] = {task->second, call.input, call.frees_input, writers[call.input]};
    std::ranges::copy(row, calls.mutable_data(i));
    for (size_t j = 0; j < call.outputs.size(); ++j) {
      *outputs.mutable_data(i, j) = call.outputs[j];
      writers[call.outputs[j]] = i * siblings + j;
    }
    for (const int64_t subnet : call.finished) *leaves.mutable_data(subnet) = leaf;
    leaf += is_last;
  }
  return py::make_tuple(tasks, calls, outputs, leaves, plan.slots);
}

py::tuple plan_calls(const Array<int32_t>& steps, const Array<int32_t>& sibling_group,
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
  return as_arrays(space::prefix_plan(lists), lists.subnets);
}

}  // namespace

void bind_plan(py::module_& module) {
  module.def("plan_calls", &plan_calls, py::arg("steps"), py::arg("sibling_group"),
             py::arg("first_token_only"));
}

}  // namespace s4ext::bindings
