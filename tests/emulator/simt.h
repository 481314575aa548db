// A SIMT machine on the host. Each thread of a block is a fiber; blocks run one after another.
//
// A warp runs alone from one block barrier to the next, and a lane from one warp-wide instruction
// to the next: the widest drift that the hardware allows, so a missing barrier shows.
#pragma once

#include <cstdint>
#include <functional>
#include <source_location>
#include <string>

namespace simt {

using Site = std::source_location;
constexpr int kLanes = 32;

struct Thread {
  unsigned index, block, block_size;
};

// The running thread.
extern Thread thread;

// Runs `kernel` as every thread of a grid. Throws std::runtime_error if a thread breaks a rule.
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel);

// Ends the launch from inside a thread.
[[noreturn]] void fail(const char* problem, Site site);

// Waits for the whole warp, which must come from the same site; `execute` then runs once, on all
// the lanes' operands.
using Collective = void (*)(void* const* operands, Site site);
void warp_collective(Collective execute, void* operand, Site site);
void block_barrier(Site site);

// "file.h:line"
std::string describe(Site site);

}  // namespace simt
