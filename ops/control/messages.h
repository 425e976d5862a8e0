#pragma once

// What one rank's monitor tells another's, each as a record. No tensor data travels this way.

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>

#include "ops/control/fault.h"
#include "ops/control/wait_for_graph.h"

namespace cgx::control {

// The sender has made a collective call. See Call.
struct CallMade {
  std::uint64_t number = 0;
  std::uint64_t position = 0;  // see CallOrder
  std::uint64_t signature = 0;
  std::uint64_t fingerprint = 0;
  std::int64_t sent = 0;  // values for the receiver and expected from it, in an all-to-all
  std::int64_t expected = 0;
  std::string text{};

  auto fields() { return std::tie(number, position, signature, fingerprint, sent, expected, text); }
};

// The call of this number threw on the sender.
struct CallFailed {
  std::uint64_t number = 0;

  auto fields() { return std::tie(number); }
};

// The sender has begun a send to the receiver. See Transfer.
struct SendBegun {
  std::int64_t tag = 0;
  std::string contents;

  auto fields() { return std::tie(tag, contents); }
};

// The sender is alive, has made so many calls, and may be blocked.
struct Heartbeat {
  std::uint64_t calls = 0;
  WaitEdge wait;

  auto fields() { return std::tie(calls, wait); }
};

// The sender leaves the group, after so many calls.
struct Goodbye {
  std::uint64_t calls = 0;
  std::string reason;  // its process's first fault, if any

  auto fields() { return std::tie(calls, reason); }
};

// A Cause says that the group is broken.
using ControlMessage = std::variant<CallMade, CallFailed, SendBegun, Heartbeat, Goodbye, Cause>;

}  // namespace cgx::control
