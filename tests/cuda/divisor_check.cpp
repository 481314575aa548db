// Compares Divisor with true division, at sizes that no emulated launch reaches. Prints the
// quotients compared and those wrong.
#include <cstdio>

#include "cuda/divisor.h"

int main() {
  constexpr uint64_t kLimit = uint64_t{1} << 31;
  int compared = 0, wrong = 0;
  const auto check = [&](unsigned value) {
    const s4ext::cuda::Divisor divisor(value);
    // The multiplier's error grows with the number, and shows first just below a multiple.
    const unsigned last = (kLimit - 1) / value * value;
    for (const unsigned number : {0u, value - 1, value, last - 1, last, unsigned(kLimit - 1)}) {
      const auto [quotient, remainder] = divisor.split(number);
      ++compared;
      wrong += quotient != number / value || remainder != number % value;
    }
  };
  for (unsigned value = 1; value <= 100000; ++value) check(value);
  for (int bits = 17; bits < 31; ++bits) {
    for (int step = -1; step <= 1; ++step) check((1u << bits) + step);
  }
  std::printf("%d %d\n", compared, wrong);
}
