// The C functions through which __init__.py steers the emulator.
#include <sstream>

#include "settings.h"

namespace {

void write_sites(std::ostream& json, const char* name, const std::set<std::string>& sites) {
  json << '"' << name << "\": [";
  for (const std::string& site : sites)
    json << (site == *sites.begin() ? "\"" : ", \"") << site << '"';
  json << "], ";
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void simt_configure(int order, int late_copies, int device, int capability, int multiprocessors,
                    int shared_limit, int recording, const char* faulty_site) {
  simt::settings = {
      simt::Order(order), late_copies != 0, {capability, multiprocessors, shared_limit}, device,
      recording != 0,     faulty_site};
}

void simt_plant(int64_t kernel, int bug) { simt::context.bugs[kernel] = simt::Bug(bug); }

int simt_is_poisoned() { return simt::context.poisoned; }

int simt_count_launches(int64_t kernel) { return simt::context.launches[kernel]; }

// The launches recorded since the last call, one JSON object a line.
const char* simt_take_records() {
  std::ostringstream json;
  for (const simt::LaunchRecord& launch : simt::records) {
    json << '{';
    for (const auto& [name, count] : launch.counts) json << '"' << name << "\": " << count << ", ";
    write_sites(json, "barriers", launch.barriers);
    write_sites(json, "waits", launch.waits);
    write_sites(json, "conflicts", launch.conflicts);
    json << "\"kernel\": " << launch.kernel << "}\n";
  }
  simt::records.clear();
  static std::string text;
  text = json.str();
  return text.c_str();
}
}
#pragma GCC visibility pop
