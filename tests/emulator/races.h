// Finds two accesses to shared memory, one of them a write, that no barrier orders. Unlike a wrong
// result, this does not depend on the schedule. It is slow, so it runs only while recording.
#pragma once

#include "simt.h"

namespace simt::races {

enum class Access {
  read,
  warp_read,  // ldmatrix: any lane may receive the bytes
  write,
  start_copy,  // a write that nothing orders until it lands
  land_copy,
};

void begin_block(size_t shared_bytes);
void pass_block_barrier();
void pass_warp_barrier();

// The running thread's access, `offset` bytes into shared memory. Ends the launch on a race.
void check(Access access, size_t offset, unsigned bytes, Site site);

}  // namespace simt::races
