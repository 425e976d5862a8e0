#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>

namespace cgx::control {

enum class FaultKind : std::uint8_t {
  kDied,          // a rank ended without a goodbye
  kUnresponsive,  // a rank is frozen or cut off
  kLeft,          // a rank exited or destroyed the group
  kMismatch,      // the ranks made different calls
  kDeadlock,      // the ranks wait for each other
  kTimeout,       // the group's timeout ran out
  kInterrupted,   // a rank got Ctrl-C
  kFailed,        // a rank met an error of its own
  kMisordered,    // a mismatch: the ranks took one group for another
};

// In the order of FaultKind.
inline constexpr std::array kFaultNames = {"died",    "unresponsive", "left",   "mismatch", "deadlock",
                                           "timeout", "interrupted",  "failed", "mismatch"};

// Why a group is broken. Code decides by the kind; the text is for people, and names the rank at fault.
struct Cause {
  FaultKind kind = FaultKind::kFailed;
  std::string text;

  auto fields() { return std::tie(kind, text); }
  bool is_valid() const { return static_cast<std::size_t>(kind) < kFaultNames.size(); }
};

// The error of every call on a broken group. Its message names the call and the cause.
struct Fault : std::runtime_error {
  explicit Fault(const std::string& message, FaultKind kind = FaultKind::kFailed)
      : std::runtime_error(message), kind(kind) {}

  FaultKind kind;
};

}  // namespace cgx::control
