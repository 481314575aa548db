// Random numbers that are the same on every platform.
#pragma once

#include <cstdint>

namespace s4ext::space {

// SplitMix64 (Steele, Lea and Flood, 2014).
class Random {
 public:
  explicit Random(uint64_t seed) : state_(mix(seed)) {}

  // In [0, 1).
  double uniform() {
    state_ += 0x9e3779b97f4a7c15;
    return static_cast<double>(static_cast<int64_t>(mix(state_) >> 11)) * 0x1p-53;
  }

  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

 private:
  uint64_t state_;
};

}  // namespace s4ext::space
