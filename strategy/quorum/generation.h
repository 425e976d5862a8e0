#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/socket.h"

namespace cgx::strategy {

// A rank of the launch. Ranks keep these numbers here, whatever they are in a generation's process group.
struct Seat {
  Endpoint door;             // where its process is, or last was; see Door
  std::int64_t process = 0;  // a random number, or 0 while the seat is empty

  bool operator==(const Seat&) const = default;
  auto fields() { return std::tie(door, process); }
};

// The processes that train together, between one regrouping and the next.
struct Generation {
  std::int64_t number = -1;  // the first is 0
  std::vector<Seat> seats{};

  bool exists() const { return number >= 0; }
  bool holds(int rank, std::int64_t process) const { return exists() && seats.at(rank).process == process; }

  // The ranks whose seats are taken, in order.
  std::vector<int> members() const;

  // Whether these members are more than half of all, or half with the first. Any two quorums have a member in
  // common, so the two sides of a cut never both have one.
  bool is_quorum(const std::vector<int>& ranks) const;

  bool operator==(const Generation&) const = default;
  auto fields() { return std::tie(number, seats); }
};

// How a new generation gets one state. Some may have committed a step that others have not, so the furthest
// state wins.
struct Healing {
  int source = 0;  // among the members
  bool is_needed = false;
};

// `marks` has the number of each member's state, or 0 if it has none. `are_alike` says that equal numbers
// mean equal weights. Returns nothing if no member has a state.
std::optional<Healing> plan_healing(const std::vector<std::int64_t>& marks, bool are_alike);

// As in "lost rank 2 (node1)". `hosts` are by rank.
std::string describe_change(const Generation& from, const Generation& to,
                            const std::vector<std::string>& hosts);

}  // namespace cgx::strategy
