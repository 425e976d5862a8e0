#pragma once

// What one rank's monitor tells another's, each as a record. The ranks "behind" a sender are itself and those
// whose way to the receiver leads through it. See Tree.

#include <compare>
#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "base/record.h"
#include "ops/control/fault.h"
#include "ops/control/membership.h"
#include "ops/control/wait_for_graph.h"

namespace cgx::control {

// One form of a call, and the ranks that made it. See Call.
struct CallForm {
  std::uint64_t signature = 0;
  std::uint64_t fingerprint = 0;
  std::uint64_t turn = 0;  // see CallOrder
  std::string text{};
  RankList ranks{};

  auto fields() { return std::tie(signature, fingerprint, turn, text, ranks); }
};

// All ranks behind the sender have made their next call. See Agreement.
struct Tally {
  std::vector<CallForm> forms{};
  std::uint64_t imbalance = 0;  // of an all-to-all: zero over all ranks if each expects what it is sent
  Blob values{};

  auto fields() { return std::tie(forms, imbalance, values); }
  bool is_valid() const { return !forms.empty(); }
};

// All ranks have made the next call, and made it alike.
struct Agreed {
  Blob values{};

  auto fields() { return std::tie(values); }
};

// An all-to-all does not add up, and this rank sends so many values to each.
struct Splits {
  std::uint64_t call = 0;
  int rank = 0;
  std::vector<std::int64_t> sent{};

  auto fields() { return std::tie(call, rank, sent); }
};

// The call of this number threw on one more rank.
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

// Of some ranks, those that have made the fewest calls.
struct Laggards {
  std::uint64_t calls = 0;
  RankList ranks{};
  std::uint64_t serial = 0;  // of the lowest one's WaitEdge at the time

  bool operator==(const Laggards&) const = default;
  auto fields() { return std::tie(calls, ranks, serial); }
};

struct RankEdge {
  int global_rank = 0;
  WaitEdge edge{};

  bool operator==(const RankEdge&) const = default;
  auto fields() { return std::tie(global_rank, edge); }
};

// The sender is alive, and this is how the ranks behind it stand. See Gossip.
struct Heartbeat {
  Laggards laggards{};
  std::vector<int> awaited{};     // the global ranks that any of them waits for
  std::vector<RankEdge> edges{};  // of those of them that any rank waits for

  bool operator==(const Heartbeat&) const = default;
  auto fields() { return std::tie(laggards, awaited, edges); }
};

enum class Presence : std::uint8_t {
  kPresent,
  kSilent,   // frozen or cut off
  kStalled,  // answers on a new connection, but its own carries nothing
  kLeft,
  kDied,
};

// What has become of a rank. Of the sender itself, this is its goodbye.
struct PresenceChanged {
  static constexpr std::uint64_t kUnknown = UINT64_MAX;

  int rank = 0;
  Presence presence = Presence::kPresent;
  std::uint64_t calls = kUnknown;  // once it has ended: no later call can be agreed
  std::string reason{};            // in a goodbye: its process's first fault, if any

  auto fields() { return std::tie(rank, presence, calls, reason); }
  bool is_valid() const { return presence <= Presence::kDied; }
};

// A point in a rank's program: its calls so far, and its notes since the last of them. See Bulletin.
struct Position {
  std::uint64_t calls = 0;
  std::uint64_t notes = 0;

  auto operator<=>(const Position&) const = default;  // NOLINT(*-use-nullptr): its own comparison with 0
  auto fields() { return std::tie(calls, notes); }
};

struct Note {
  int rank = 0;
  Position position{};
  std::int64_t stage = 0;
  std::uint64_t key = 0;
  Blob contents{};

  auto fields() { return std::tie(rank, position, stage, key, contents); }
};

// How far some ranks have all got. Their notes lag behind their calls while one waits to be filled.
struct Progress {
  std::uint64_t calls = 0;
  Position posted{};

  bool operator==(const Progress&) const = default;
  auto fields() { return std::tie(calls, posted); }
};

// The ranks behind the sender have got further, and these are their new notes and ballots.
struct Notes {
  Progress progress{};
  std::vector<Note> notes{};

  auto fields() { return std::tie(progress, notes); }
};

// A Cause says that the group is broken.
using ControlMessage =
    std::variant<Tally, Agreed, Splits, CallFailed, SendBegun, Heartbeat, PresenceChanged, Notes, Cause>;

}  // namespace cgx::control
