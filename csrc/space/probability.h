// Probabilities that cannot underflow, and random numbers to draw with. Both use only operations
// that IEEE 754 rounds exactly, so a seed gives the same draws on every platform.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace s4ext::space {

// mantissa * 2^exponent. One subnet of a deep space can be less likely than the smallest double.
class Probability {
 public:
  Probability() = default;
  explicit Probability(double mantissa, int exponent = 0) {
    mantissa_ = std::frexp(mantissa, &exponent_);
    exponent_ += exponent;
  }

  bool is_zero() const { return mantissa_ == 0; }
  double value() const { return std::ldexp(mantissa_, exponent_); }

  Probability operator+(Probability other) const {
    if (is_zero()) return other;
    if (other.is_zero()) return *this;
    const int top = std::max(exponent_, other.exponent_);
    return Probability(
        std::ldexp(mantissa_, exponent_ - top) + std::ldexp(other.mantissa_, other.exponent_ - top),
        top);
  }

  Probability operator/(double divisor) const {
    return Probability(mantissa_ / divisor, exponent_);
  }

  double share_of(Probability whole) const {
    return std::ldexp(mantissa_ / whole.mantissa_, exponent_ - whole.exponent_);
  }

 private:
  double mantissa_ = 0;
  int exponent_ = 0;
};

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
