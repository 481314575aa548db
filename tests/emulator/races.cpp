#include "races.h"

#include <vector>

namespace simt::races {
namespace {

constexpr int kSeveral = -1;
constexpr unsigned kCellBytes = 2, kNever = ~0u;

// Who made an access, and how many barriers they had passed.
struct Stamp {
  int warp = kSeveral, lane = kSeveral;
  unsigned block_barriers = 0, warp_barriers = 0;

  bool precedes(const Stamp& now) const {
    if (block_barriers != now.block_barriers) return block_barriers < now.block_barriers;
    if (warp != now.warp) return false;
    return warp_barriers < now.warp_barriers || (lane == now.lane && lane != kSeveral);
  }
};

struct Cell {
  Stamp write, reads;
};

std::vector<Cell> cells;
unsigned block_barriers, warp_barriers[kLanes];

Stamp with_read(const Stamp& reads, Stamp now) {
  if (reads.precedes(now)) return now;
  now.lane = kSeveral;
  if (reads.warp != now.warp) now.warp = kSeveral;
  return now;
}

}  // namespace

void begin_block(size_t shared_bytes) {
  cells.assign(shared_bytes / kCellBytes, {});
  block_barriers = 1;
}

void pass_block_barrier() { ++block_barriers; }
void pass_warp_barrier() { ++warp_barriers[thread.index / kLanes]; }

void check(Access access, size_t offset, unsigned bytes, Site site) {
  const int warp = thread.index / kLanes, lane = thread.index % kLanes;
  const Stamp now{warp, access == Access::warp_read ? kSeveral : lane, block_barriers,
                  warp_barriers[warp]};
  for (size_t i = offset / kCellBytes; i < (offset + bytes) / kCellBytes; ++i) {
    Cell& cell = cells[i];
    if (access != Access::land_copy && !cell.write.precedes(now)) {
      fail(cell.write.block_barriers == kNever ? "a race with a copy in flight"
                                               : "a race with an earlier write",
           site);
    }
    if (access == Access::read || access == Access::warp_read) {
      cell.reads = with_read(cell.reads, now);
      continue;
    }
    if (!cell.reads.precedes(now)) fail("a race with an earlier read", site);
    cell.write = access == Access::start_copy ? Stamp{.block_barriers = kNever} : now;
  }
}

}  // namespace simt::races
