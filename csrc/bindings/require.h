// How the bindings refuse an argument. Python sees a ValueError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace s4ext::bindings {

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) [[likely]] {
    return;
  }
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace s4ext::bindings
