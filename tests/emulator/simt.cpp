// The scheduler.
#include "simt.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>

#include "fiber.h"
#include "memory.h"
#include "races.h"
#include "settings.h"

namespace simt {

Thread thread;
Settings settings;
std::vector<LaunchRecord> records;

namespace {

constexpr unsigned kMaxThreads = 1024;

enum class Stop { collective, barrier, exit };

struct Lane {
  Fiber fiber;
  Stop stop;
  Site site;
  Collective execute;
};

Fiber scheduler;
Lane lanes[kMaxThreads];
void* operands[kMaxThreads];
unsigned fibers_ready = 0;
const std::function<void()>* running_kernel;
std::string failure;
std::minstd_rand random_order;

// The lanes that the running warp has yet to run, which hand over to each other directly.
unsigned queue[kLanes], queued = 0;

Fiber& next_in_queue() {
  if (queued == 0) return scheduler;
  thread.index = queue[--queued];
  return lanes[thread.index].fiber;
}

void stop(Stop reason, Site site, Collective execute) {
  Lane& lane = lanes[thread.index];
  lane.stop = reason;
  lane.site = site;
  lane.execute = execute;
  lane.fiber.switch_to(next_in_queue());
}

void lane_main() {
  for (;;) {
    (*running_kernel)();
    end_thread();
    stop(Stop::exit, {}, nullptr);
  }
}

std::vector<unsigned> in_schedule_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings.order == Order::reversed) std::ranges::reverse(order);
  if (settings.order == Order::shuffled) std::ranges::shuffle(order, random_order);
  return order;
}

void require_together(const Lane& a, const Lane& b) {
  if (a.stop == b.stop && a.execute == b.execute && a.site.line() == b.site.line() &&
      a.site.file_name() == b.site.file_name()) {
    return;
  }
  const auto place = [](const Lane& lane) {
    return lane.stop == Stop::exit ? "the end of the kernel" : describe(lane.site);
  };
  throw std::runtime_error("divergent threads: some at " + place(a) + ", some at " + place(b));
}

// Until the warp reaches a block barrier or its end.
void run_warp(unsigned warp) {
  const unsigned first = warp * kLanes;
  unsigned order[kLanes];
  std::ranges::transform(in_schedule_order(kLanes), std::rbegin(order),
                         [&](unsigned lane) { return first + lane; });
  for (;;) {
    std::memcpy(queue, order, sizeof(queue));
    queued = kLanes;
    scheduler.switch_to(next_in_queue());
    if (!failure.empty()) throw std::runtime_error(failure);
    if (settings.recording) count_lane_accesses();
    const Lane& leader = lanes[first];
    for (unsigned lane = 1; lane < kLanes; ++lane) require_together(leader, lanes[first + lane]);
    if (leader.stop != Stop::collective) return;
    leader.execute(operands + first, leader.site);
  }
}

void run_block(unsigned warps) {
  do {
    for (unsigned warp : in_schedule_order(warps)) run_warp(warp);
    for (unsigned warp = 1; warp < warps; ++warp) require_together(lanes[0], lanes[warp * kLanes]);
    races::pass_block_barrier();
  } while (lanes[0].stop != Stop::exit);
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  static std::mutex one_launch;
  const std::lock_guard lock(one_launch);
  if (threads % kLanes != 0) throw std::runtime_error("only whole warps are emulated");
  for (; fibers_ready < threads; ++fibers_ready) lanes[fibers_ready].fiber.reset(lane_main);
  running_kernel = &kernel;
  random_order.seed(blocks + threads);
  failure.clear();
  if (settings.recording) {
    records.emplace_back().counts = {
        {"blocks", blocks}, {"threads", threads}, {"shared_bytes", shared_bytes}};
  }
  begin_launch(threads, shared_bytes);
  try {
    for (unsigned block : in_schedule_order(blocks)) {
      thread = {0, block, threads};
      begin_block();
      run_block(threads / kLanes);
    }
  } catch (...) {
    fibers_ready = 0;
    throw;
  }
}

void fail(const char* problem, Site site) {
  failure = std::string(problem) + " at " + describe(site) + ", in thread " +
            std::to_string(thread.index) + " of block " + std::to_string(thread.block);
  for (;;) lanes[thread.index].fiber.switch_to(scheduler);
}

void warp_collective(Collective execute, void* operand, Site site) {
  operands[thread.index] = operand;
  stop(Stop::collective, site, execute);
}

void block_barrier(Site site) {
  if (settings.recording && thread.index == 0) record().barriers.insert(describe(site));
  if (!is_faulty(site)) stop(Stop::barrier, site, nullptr);
}

std::string describe(Site site) {
  const char* slash = std::strrchr(site.file_name(), '/');
  return (slash ? slash + 1 : site.file_name()) + (":" + std::to_string(site.line()));
}

}  // namespace simt
