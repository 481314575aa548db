// Division by a value that the launcher knows, as a product and a shift. A GPU has no instruction
// that divides, and takes some twenty.
#pragma once

#include <bit>

#include "cuda/ptx.h"

namespace s4ext::cuda {

struct Divisor {
  struct Parts {
    unsigned quotient, remainder;
  };

  unsigned value, shift, multiplier;

  explicit Divisor(unsigned divisor = 1)
      : value(divisor),
        shift(31 + std::bit_width(divisor - 1)),
        multiplier(((uint64_t{1} << shift) + divisor - 1) / divisor) {}

  // Exact below 2^31.
  S4EXT_DEVICE Parts split(unsigned number) const {
    const unsigned quotient = uint64_t{number} * multiplier >> shift;
    return {quotient, number - quotient * value};
  }
};

}  // namespace s4ext::cuda
