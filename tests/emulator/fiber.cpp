// swapcontext makes a system call for each switch, so a context only starts a fiber, and GCC's
// builtin jumps do the rest. This file is built without sanitizers, which would take those jumps
// for the unwinding of one stack.
#include "fiber.h"

#include <ucontext.h>

#include <cstdlib>
#include <utility>

extern "C" [[gnu::weak, gnu::visibility("default")]] void __asan_unpoison_memory_region(
    const volatile void*, size_t);

namespace simt {

constexpr size_t kStackBytes = 256 * 1024;

void Fiber::reset(void (*entry)()) {
  if (!stack_) stack_.reset(new char[kStackBytes]);
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stack_.get(), kStackBytes);
  entry_ = entry;
}

[[gnu::noinline]] void Fiber::switch_to(Fiber& next) {
  if (__builtin_setjmp(saved_) == 0) next.resume();
}

[[gnu::noinline]] void Fiber::resume() {
  if (!entry_) __builtin_longjmp(saved_, 1);
  static ucontext_t context;
  getcontext(&context);
  // Stacks that all end at the same offset would fight over a few cache sets.
  static size_t started = 0;
  context.uc_stack = {stack_.get(), 0, kStackBytes - started++ % 64 * 448};
  context.uc_link = nullptr;
  makecontext(&context, std::exchange(entry_, nullptr), 0);
  setcontext(&context);
  std::abort();
}

}  // namespace simt
