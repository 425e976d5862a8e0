#pragma once

#include <cstdio>
#include <string>

namespace cgx {

// Writes to stderr, from any thread. Python's logging would need the GIL, which may be the very thing that a
// background thread is waiting for.
inline void log_line(const std::string& message) {
  std::fputs(("lightning-cgx: " + message + "\n").c_str(), stderr);
}

}  // namespace cgx
