#include "memory.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "races.h"
#include "settings.h"

namespace simt {
namespace {

using races::Access;

constexpr unsigned kBanks = 32, kCopyBytes = 16, kSectorBytes = 32;
constexpr char kPoison = '\xff';  // NaN in bf16, fp16 and fp32

struct Copy {
  char* to;
  const void* from;
  int bytes;
  unsigned group;

  void land() const {
    std::memset(to, 0, kCopyBytes);
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
};

struct Copies {
  std::vector<Copy> pending;
  unsigned committed = 0;
};

// A warp's n-th visit to a site is taken to be each lane's n-th.
struct SiteAccesses {
  struct Visit {
    uint32_t addresses[kLanes];
  };
  Site site;
  unsigned bytes;
  unsigned visits_by_lane[kLanes] = {};
  std::vector<Visit> visits = {};
};

std::vector<char> shared;
std::vector<Copies> copies;
std::map<std::pair<const char*, unsigned>, SiteAccesses> lane_accesses;
std::unordered_set<uintptr_t> sectors_read;

void note_shared(Access access, uint32_t address, unsigned bytes, Site site) {
  if (!settings.recording) return;
  races::check(access, address - kSharedBase, bytes, site);
  SiteAccesses& accesses =
      lane_accesses.try_emplace({site.file_name(), site.line()}, SiteAccesses{site, bytes})
          .first->second;
  const unsigned lane = thread.index % kLanes, visit = accesses.visits_by_lane[lane]++;
  if (visit == accesses.visits.size()) accesses.visits.emplace_back();
  accesses.visits[visit].addresses[lane] = address;
}

void check_global(const void* address, unsigned width, Site site) {
  if (reinterpret_cast<uintptr_t>(address) % width != 0) fail("a misaligned global access", site);
}

void note_read(const void* from, unsigned bytes, unsigned width) {
  if (!settings.recording || bytes == 0) return;
  record().counts[width == kCopyBytes ? "wide_read_bytes" : "narrow_read_bytes"] += bytes;
  if (sectors_read.insert(reinterpret_cast<uintptr_t>(from) / kSectorBytes).second) {
    record().counts["distinct_read_bytes"] += kSectorBytes;
  }
}

}  // namespace

void begin_launch(unsigned threads, size_t shared_bytes) {
  shared.resize(shared_bytes);
  copies.assign(threads, {});
  lane_accesses.clear();
  sectors_read.clear();
}

void begin_block() {
  std::ranges::fill(shared, kPoison);
  if (settings.recording) races::begin_block(shared.size());
}

void end_thread() {
  if (!copies[thread.index].pending.empty()) fail("cp.async still in flight", Site::current());
}

char* shared_address(uint32_t address, unsigned bytes, Site site) {
  if (address % bytes != 0) fail("a misaligned shared access", site);
  if (address < kSharedBase || address - kSharedBase + bytes > shared.size()) {
    fail("a shared access out of bounds", site);
  }
  return shared.data() + (address - kSharedBase);
}

void read_shared(void* to, uint32_t from, unsigned bytes, Site site) {
  std::memcpy(to, shared_address(from, bytes, site), bytes);
  note_shared(Access::read, from, bytes, site);
}

void write_shared(uint32_t to, const void* from, unsigned bytes, Site site) {
  std::memcpy(shared_address(to, bytes, site), from, bytes);
  note_shared(Access::write, to, bytes, site);
}

void read_global(void* to, const void* from, unsigned bytes, Site site) {
  check_global(from, bytes, site);
  std::memcpy(to, from, bytes);
  note_read(from, bytes, bytes);
}

void write_global(void* to, const void* from, unsigned bytes, Site site) {
  check_global(to, bytes, site);
  std::memcpy(to, from, bytes);
  if (!settings.recording) return;
  record().counts[bytes == kCopyBytes ? "wide_written_bytes" : "narrow_written_bytes"] += bytes;
}

void copy_async(uint32_t to, const void* from, int bytes, Site site) {
  if (bytes < 0 || bytes > int{kCopyBytes}) fail("a cp.async size outside 0 to 16", site);
  check_global(from, kCopyBytes, site);
  note_read(from, bytes, kCopyBytes);
  Copies& own = copies[thread.index];
  const Copy copy{shared_address(to, kCopyBytes, site), from, bytes, own.committed};
  note_shared(settings.late_copies ? Access::start_copy : Access::write, to, kCopyBytes, site);
  if (!settings.late_copies) return copy.land();
  // In flight, the destination holds neither the old bytes nor the new.
  std::memset(copy.to, kPoison, kCopyBytes);
  own.pending.push_back(copy);
}

void commit_copies() { ++copies[thread.index].committed; }

void wait_for_copies(unsigned pending, Site site) {
  if (settings.recording && thread.index == 0) record().waits.insert(describe(site));
  if (is_faulty(site)) ++pending;
  Copies& own = copies[thread.index];
  auto copy = own.pending.begin();
  for (; copy != own.pending.end() && copy->group + pending < own.committed; ++copy) {
    copy->land();
    if (settings.recording)
      races::check(Access::land_copy, copy->to - shared.data(), kCopyBytes, site);
  }
  own.pending.erase(own.pending.begin(), copy);
}

// Shared memory serves 128 bytes a cycle: 32 lanes of a word or less, or 8 lanes of 16 bytes. A
// bank that is asked for several different words takes a cycle for each.
void count_banks(const uint32_t (&addresses)[kLanes], unsigned bytes, Site site) {
  const unsigned words = std::max(bytes / 4, 1u), together = kLanes / words;
  int conflicts = 0;
  for (unsigned first = 0; first < kLanes; first += together) {
    const uint32_t* phase = addresses + first;
    int asked[kBanks] = {};
    for (unsigned lane = 0; lane < together; ++lane) {
      const auto same_word = [&](uint32_t other) { return other / 4 == phase[lane] / 4; };
      if (phase[lane] && std::none_of(phase, phase + lane, same_word)) {
        ++asked[phase[lane] / 4 % kBanks];
      }
    }
    conflicts += std::max(*std::ranges::max_element(asked) - 1, 0);
  }
  if (conflicts == 0) return;
  record().counts["bank_conflicts"] += conflicts;
  record().conflicts.insert(describe(site));
}

void count_lane_accesses() {
  for (const auto& [key, accesses] : lane_accesses) {
    for (const auto& visit : accesses.visits) {
      count_banks(visit.addresses, accesses.bytes, accesses.site);
    }
  }
  lane_accesses.clear();
}

}  // namespace simt
