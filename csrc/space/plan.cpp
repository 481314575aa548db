#include "space/plan.h"

#include <algorithm>
#include <numeric>

namespace s4ext::space {
namespace {

using Subnets = std::span<const int64_t>;

// Subnets that agree on all steps up to and including `step`.
struct Node {
  Subnets subnets;
  int32_t step;
  bool is_last, first_token_only;
};

// Nodes that one kernel call computes.
struct Call {
  std::vector<Node> nodes;
  bool first_token_only;

  size_t subnets() const {
    size_t total = 0;
    for (const Node& node : nodes) total += node.subnets.size();
    return total;
  }
};

class Planner {
 public:
  explicit Planner(const StepLists& lists) : lists_(lists) {}

  Plan run() {
    std::vector<int64_t> order(lists_.subnets);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
      return std::ranges::lexicographical_compare(row(a), row(b));
    });
    descend(order, 0, take_slot(false));
    return std::move(plan_);
  }

 private:
  std::span<const int32_t> row(int64_t subnet) const {
    return {lists_.steps + subnet * lists_.length, static_cast<size_t>(lists_.length)};
  }

  bool ends_at(int64_t subnet, int64_t level) const {
    return level + 1 == lists_.length || row(subnet)[level + 1] == kNoStep;
  }

  // A slot is as large as the most that it holds, so single tokens get slots of their own.
  int32_t take_slot(bool first_token_only) {
    std::vector<int32_t>& free = free_slots_[first_token_only];
    if (free.empty()) {
      holds_one_token_.push_back(first_token_only);
      return plan_.slots++;
    }
    const int32_t slot = free.back();
    free.pop_back();
    return slot;
  }

  std::vector<Node> children(Subnets subnets, int64_t level) const {
    std::vector<Node> nodes;
    for (size_t begin = 0, end = 0; begin < subnets.size(); begin = end) {
      Node node{{}, row(subnets[begin])[level], ends_at(subnets[begin], level), true};
      for (; end < subnets.size() && row(subnets[end])[level] == node.step &&
             ends_at(subnets[end], level) == node.is_last;
           ++end) {
        node.first_token_only &= lists_.first_token_only[subnets[end] * lists_.length + level];
      }
      node.subnets = subnets.subspan(begin, end - begin);
      nodes.push_back(node);
    }
    return nodes;
  }

  // Largest step first: a node joins a larger sibling's call if that computes the tokens it needs.
  std::vector<Call> calls(const std::vector<Node>& nodes) const {
    std::vector<Call> calls;
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      const int32_t group = lists_.sibling_group[node->step];
      const auto host = std::ranges::find_if(calls, [&](const Call& call) {
        const Node& other = call.nodes.front();
        return group != kNoSiblings && lists_.sibling_group[other.step] == group &&
               !node->is_last && !other.is_last &&
               (node->first_token_only || !call.first_token_only);
      });
      if (host == calls.end()) {
        calls.push_back({{*node}, node->first_token_only});
      } else {
        host->nodes.insert(host->nodes.begin(), *node);
      }
    }
    // The largest subtree goes last, so that the shared input is freed before it is walked.
    std::ranges::stable_sort(calls, {}, &Call::subnets);
    return calls;
  }

  void descend(Subnets subnets, int64_t level, int32_t input) {
    const std::vector<Call> all = calls(children(subnets, level));
    for (const Call& call : all) {
      Instruction instruction{input, {}, {}, call.first_token_only, {}, &call == &all.back()};
      for (const Node& node : call.nodes) {
        instruction.steps.push_back(node.step);
        if (node.is_last) {
          instruction.finished.assign(node.subnets.begin(), node.subnets.end());
        } else {
          instruction.outputs.push_back(take_slot(call.first_token_only));
        }
      }
      if (instruction.frees_input) free_slots_[holds_one_token_[input]].push_back(input);
      plan_.instructions.push_back(instruction);

      std::vector<size_t> order(instruction.outputs.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [&](size_t i) { return call.nodes[i].subnets.size(); });
      for (size_t i : order) descend(call.nodes[i].subnets, level + 1, instruction.outputs[i]);
    }
  }

  const StepLists& lists_;
  Plan plan_{{}, 0};
  std::vector<int32_t> free_slots_[2];
  std::vector<bool> holds_one_token_;
};

}  // namespace

Plan prefix_plan(const StepLists& lists) { return Planner(lists).run(); }

}  // namespace s4ext::space
