#pragma once

#include <cstdio>
#include <string>

namespace cgx::control {

// Background threads report through this: Python's logging would need the GIL, which may be the very thing
// that they are waiting for.
inline void log(const std::string& message) {
  std::fputs(("lightning-cgx: " + message + "\n").c_str(), stderr);
}

}  // namespace cgx::control
