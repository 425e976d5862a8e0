#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "ops/control/messages.h"
#include "ops/control/tree.h"

namespace cgx::control {

// What the heartbeats say of the other ranks: which have made the fewest calls, and whom they wait for. Each
// heartbeat sums up the ranks behind its sender, so its size does not grow with the group.
class Gossip {
 public:
  Gossip(const Membership& membership, const Tree& tree);

  // Throws MalformedRecord.
  void record(int peer, Heartbeat heartbeat);

  // For a peer that has gone quiet. What it said of those behind it is out of date, and they are not to
  // blame.
  void doubt(int peer);

  // For a peer that has ended.
  void forget(int peer) { latest_.erase(peer); }

  // Those of the other ranks that have made the fewest calls, if they have not made this one.
  std::optional<Laggards> short_of(std::uint64_t call) const;

  // `calls` and `edge` are this rank's.
  Heartbeat heartbeat_for(int peer, std::uint64_t calls, const WaitEdge& edge) const;

 private:
  const Membership& membership_;
  const Tree& tree_;
  std::map<int, Heartbeat> latest_;  // from each branch
};

}  // namespace cgx::control
