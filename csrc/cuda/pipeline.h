// A ring of shared-memory stages that cp.async fills ahead of the tensor cores.
//
// A kernel calls fill() stages - 1 times, then acquire() and fill() in turn. The barrier in
// acquire() both publishes the oldest stage and frees the one that the next fill() overwrites.
// The number of stages is the launcher's choice, since it depends on the card's shared memory.
#pragma once

#include "cuda/ptx.h"

namespace s4ext::cuda {

constexpr int kMinStages = 2;
constexpr int kMaxStages = 4;

template <int StageBytes>
class Pipeline {
 public:
  S4EXT_DEVICE Pipeline(Shared memory, int stages) : memory_(memory), stages_(stages) {}

  // `copy(stage)` starts the copies, or none after the last tile: a group is counted either way.
  template <class Copy>
  S4EXT_DEVICE void fill(Copy&& copy) {
    copy(advance(write_));
    commit_copies();
  }

  template <class Copy>
  S4EXT_DEVICE void start(Copy&& copy) {
#pragma unroll 1
    for (int stage = 1; stage < stages_; ++stage) fill(copy);
  }

  // Right after start(): publishes the copies that were committed before it.
  S4EXT_DEVICE void acquire_earlier_copies() const {
    if (stages_ == 2) wait_for_copies<1>();
    if (stages_ == 3) wait_for_copies<2>();
    if (stages_ == 4) wait_for_copies<3>();
    block_barrier();
  }

  S4EXT_DEVICE Shared acquire() {
    if (stages_ == 2) wait_for_copies<0>();
    if (stages_ == 3) wait_for_copies<1>();
    if (stages_ == 4) wait_for_copies<2>();
    block_barrier();
    return advance(read_);
  }

 private:
  S4EXT_DEVICE Shared advance(int& stage) const {
    const Shared address = memory_ + stage * StageBytes;
    stage = stage + 1 == stages_ ? 0 : stage + 1;
    return address;
  }

  Shared memory_;
  int stages_, read_ = 0, write_ = 0;
};

}  // namespace s4ext::cuda
