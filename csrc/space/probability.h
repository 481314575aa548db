// Probabilities that cannot underflow. They use only operations that IEEE 754 rounds exactly, so a
// seed gives the same draws on every platform.
#pragma once

#include <algorithm>
#include <cmath>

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

}  // namespace s4ext::space
