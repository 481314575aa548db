// Shared memory, global memory and cp.async: checked, and counted while recording.
#pragma once

#include "simt.h"

namespace simt {

// Where dynamic shared memory starts. A kernel must not assume zero.
constexpr uint32_t kSharedBase = 1024;

void begin_launch(unsigned threads, size_t shared_bytes);
void begin_block();
void end_thread();

// The host address of `bytes` of shared memory, which must be aligned and in bounds.
char* shared_address(uint32_t address, unsigned bytes, Site site);

// One lane's accesses. Shared ones are matched with the other lanes' to count bank conflicts.
void read_shared(void* to, uint32_t from, unsigned bytes, Site site);
void write_shared(uint32_t to, const void* from, unsigned bytes, Site site);
void read_global(void* to, const void* from, unsigned bytes, Site site);
void write_global(void* to, const void* from, unsigned bytes, Site site);

void copy_async(uint32_t to, const void* from, int bytes, Site site);
void commit_copies();
void wait_for_copies(unsigned pending, Site site);

// Counts one warp-wide access of `bytes` a lane. An address of zero marks an idle lane.
void count_banks(const uint32_t (&addresses)[kLanes], unsigned bytes, Site site);
// Counts the lanes' accesses since the warp was last together.
void count_lane_accesses();

}  // namespace simt
