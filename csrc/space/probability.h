// Probabilities that cannot underflow. They use only operations that IEEE 754 rounds exactly, so a
// seed gives the same draws on every platform.
#pragma once

#include <cmath>

namespace s4ext::space {

// mantissa * 2^exponent. One subnet of a deep space can be less likely than the smallest double.
// The exponent moves in large steps, so that most sums are one addition.
class Probability {
 public:
  Probability() = default;
  explicit Probability(double mantissa, int exponent = 0)
      : mantissa_(mantissa), exponent_(exponent) {}

  bool is_zero() const { return mantissa_ == 0; }
  double value() const { return std::ldexp(mantissa_, exponent_); }

  Probability operator+(Probability other) const {
    if (exponent_ == other.exponent_) return Probability(mantissa_ + other.mantissa_, exponent_);
    if (is_zero()) return other;
    if (other.is_zero()) return *this;
    if (exponent_ < other.exponent_) return other + *this;
    return Probability(mantissa_ + std::ldexp(other.mantissa_, other.exponent_ - exponent_),
                       exponent_);
  }

  Probability operator/(double divisor) const {
    const double quotient = mantissa_ / divisor;
    if (quotient == 0 || quotient > 0x1p-256) return Probability(quotient, exponent_);
    return Probability(quotient * 0x1p256, exponent_ - 256);
  }

  double share_of(Probability whole) const {
    return std::ldexp(mantissa_ / whole.mantissa_, exponent_ - whole.exponent_);
  }

 private:
  double mantissa_ = 0;
  int exponent_ = 0;
};

}  // namespace s4ext::space
