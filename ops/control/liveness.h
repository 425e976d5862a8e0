#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "ops/control/fault.h"
#include "ops/control/interrupts.h"
#include "ops/control/membership.h"

namespace cgx::control {

// Something that this rank waits for: a collective, or a send or receive.
struct Wait {
  static constexpr int kAnyPeer = -1;

  std::string text;
  Duration timeout{};
  std::uint64_t call = 0;  // 0 for a send or receive
  int peer = kAnyPeer;
  unsigned interrupts = interrupt_count();  // one more ends the wait
};

// What is known of each peer, and whether a wait can still end well. A peer's state matters only to a wait
// that needs it, so ranks may finish in any order. All times are on the monitor's clock, which stands still
// while this process is suspended. A method that returns a cause has found a fault.
class Liveness {
 public:
  // Unless `calls_are_announced`, a peer's count of calls is exact only in its goodbye.
  Liveness(const Membership& membership, Duration timeout, bool calls_are_announced)
      : membership_(membership),
        timeout_(timeout),
        calls_are_announced_(calls_are_announced),
        peers_(membership.size()) {}

  void heard(int peer, Duration now) { peers_[peer].heard = now; }
  void reached(int peer, std::uint64_t calls) { peers_[peer].calls = calls; }
  void said_goodbye(int peer, std::string reason);
  void disconnected(int peer, Duration now);

  // Has a peer ended without making this call?
  std::optional<Cause> check_departures(std::uint64_t call) const;

  std::optional<Cause> check(const Wait& wait, Duration since, Duration now) const;

  // For a wait that has failed: has a peer that it needed ended?
  std::optional<Cause> explain(const Wait& wait) const;

  // In the default group: see Process::MemberCheck.
  std::optional<Cause> check_members(const std::vector<int>& ranks, bool failed, Duration now) const;

  // The peers that have not made the call, or the one of a send or receive.
  std::vector<int> awaited(const Wait& wait) const;

  // As in "rank 1 (node0), which has not made the call".
  std::string describe_awaited(const Wait& wait) const;

 private:
  enum class Presence : std::uint8_t { kPresent, kLeft, kDied };

  struct Peer {
    Presence presence = Presence::kPresent;
    Duration heard{};
    std::uint64_t calls = 0;
    std::string reason;
  };

  template <typename Predicate>
  std::vector<int> peers_of(const Wait& wait, Predicate predicate) const;
  std::optional<Cause> describe_ending(const std::vector<int>& ranks) const;
  std::optional<Cause> check_silence(const Wait& wait, Duration now) const;

  const Membership& membership_;
  const Duration timeout_;
  const bool calls_are_announced_;
  std::vector<Peer> peers_;
  int ended_ = 0;
};

}  // namespace cgx::control
