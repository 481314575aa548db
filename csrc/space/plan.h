// Merges many subnets' step lists into a prefix tree, and orders it for a depth-first walk.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace s4ext::space {

constexpr int32_t kNoStep = -1;
constexpr int32_t kNoSiblings = -1;

struct StepLists {
  int64_t subnets, length;
  const int32_t* steps;          // [subnets, length] step numbers, padded with kNoStep
  const bool* first_token_only;  // [subnets, length]: the subnet reads only token 0 of this output
  // For each step number. Steps of one group are partial sums of its highest-numbered step.
  std::span<const int32_t> sibling_group;
};

// Activations live in numbered slots. Slot 0 starts with the images.
struct Instruction {
  int32_t input;
  std::vector<int32_t> steps;    // ascending siblings, run as one call
  std::vector<int32_t> outputs;  // a slot for each step; empty for a last step
  bool first_token_only;
  std::vector<int64_t> finished;  // the subnets whose last step this is
  bool frees_input;
};

struct Plan {
  std::vector<Instruction> instructions;
  int32_t slots;  // the most whole activations alive at once, plus the most single tokens
};

Plan prefix_plan(const StepLists& lists);

}  // namespace s4ext::space
