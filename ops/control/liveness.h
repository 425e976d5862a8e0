#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "ops/control/fault.h"
#include "ops/control/interrupts.h"
#include "ops/control/membership.h"
#include "ops/control/messages.h"
#include "ops/control/tree.h"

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

// What is known of each member, and whether a wait can still end well. A member's state matters only to a
// wait that needs it, so ranks may finish in any order.
//
// This rank observes its peers, which are the members that it has a connection to, and is told of the rest.
// All times are on the monitor's clock, which stands still while this process is suspended. A method that
// returns a cause has found a fault.
class Liveness {
 public:
  Liveness(const Membership& membership, const Tree& tree, Duration timeout);

  // The peer's connection has carried something, or it has answered on a new one.
  void heard(int peer, Duration now);
  void answered(int peer, Duration now);

  // Makes a member a peer. Returns whether a connection has to be made.
  bool follow(int member, Duration now);

  // The peers whose heartbeats are overdue.
  std::vector<int> quiet_peers(Duration now) const;

  // The peers that have fallen silent or come back since the last look.
  std::vector<PresenceChanged> observe(Duration now);

  void record(const PresenceChanged& news, Duration now);
  bool is_present(int member) const { return states_[member].presence == Presence::kPresent; }
  bool has_ended(int member) const { return states_[member].has_ended(); }

  // Whether a rank that relays has said goodbye, so that there may be no more news of others.
  bool has_relay_left() const;

  // Whether that is so, and the member has never been connected either.
  bool is_out_of_sight(int member) const;

  // Has a member ended without making this call?
  std::optional<Cause> check_departures(std::uint64_t call) const;

  std::optional<Cause> check(const Wait& wait, Duration since, Duration now) const;

  // For a wait that has failed: has a member that it needed ended?
  std::optional<Cause> explain(const Wait& wait) const;

  // In the default group: see Process::MemberCheck.
  std::optional<Cause> check_members(const std::vector<int>& ranks, bool failed, Duration now) const;

 private:
  struct MemberState {
    Presence presence = Presence::kPresent;
    Duration since{};
    std::uint64_t calls = PresenceChanged::kUnknown;
    std::string reason;

    bool has_ended() const { return presence == Presence::kLeft || presence == Presence::kDied; }
  };

  struct Observation {
    Duration heard{};
    Duration answered{};
    bool is_connected = true;
    Presence presence = Presence::kPresent;
  };

  template <typename Predicate>
  std::vector<int> needed_by(const Wait& wait, Predicate predicate) const;
  std::optional<Cause> describe_ending(const std::vector<int>& ranks) const;
  std::optional<Cause> check_silence(const Wait& wait, Duration now) const;
  bool any_relay_is(Presence presence) const;
  bool is_cut_off(Duration now) const;

  const Membership& membership_;
  const Tree& tree_;
  const Duration timeout_;
  std::vector<MemberState> states_;
  std::map<int, Observation> peers_;
  int ended_ = 0;
};

}  // namespace cgx::control
