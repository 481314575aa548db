// Stacks that take turns on one host thread.
#pragma once

#include <memory>

namespace simt {

class Fiber {
 public:
  // Stands for the host thread's own stack.
  Fiber() = default;

  // Abandons whatever the fiber was doing. It will next run `entry`, which must not return.
  void reset(void (*entry)());

  // Called on this fiber; returns when another switches back.
  void switch_to(Fiber& next);

 private:
  [[noreturn]] void resume();

  std::unique_ptr<char[]> stack_;
  void (*entry_)() = nullptr;  // null once started
  void* saved_[5] = {};
};

}  // namespace simt
