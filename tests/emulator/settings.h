// What a test may choose about the emulated card, and what it may read back.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "simt.h"

namespace simt {

enum class Order { forward, reversed, shuffled };

struct Card {
  int capability, multiprocessors, shared_limit;
};

struct Settings {
  Order order = Order::shuffled;  // of the warps between barriers, and of a warp's lanes
  bool late_copies = true;        // cp.async lands when a wait demands it, rather than at once
  Card card{9, 1, 227 * 1024};
  int device = 0;
  bool recording = false;
  // A planted fault. The barrier at this site is left out; the wait allows one more group.
  std::string faulty_site;
};

struct LaunchRecord {
  int64_t kernel = 0;  // its offset in the library
  std::map<std::string, int64_t> counts;
  std::set<std::string> barriers, waits, conflicts;  // sites
};

enum class Bug { none, illegal_address, wrong_sums };

// What lasts as long as the process, as a CUDA context does.
struct Context {
  std::map<int64_t, int64_t> launches;  // by the kernel's offset in the library
  std::map<int64_t, Bug> bugs;          // planted ones, by the same
  Bug running = Bug::none;
  bool poisoned = false;  // by an illegal address: every later call fails
};

extern Settings settings;
extern std::vector<LaunchRecord> records;
extern Context context;

// The record of the running launch; only while `settings.recording`.
inline LaunchRecord& record() { return records.back(); }

inline bool is_faulty(Site site) {
  return !settings.faulty_site.empty() && describe(site) == settings.faulty_site;
}

}  // namespace simt
