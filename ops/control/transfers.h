#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "ops/control/fault.h"
#include "ops/control/membership.h"

namespace cgx::control {

// One side of a send and its receive.
struct Transfer {
  static constexpr int kAnyPeer = -1;

  std::int64_t tag = 0;
  int peer = kAnyPeer;
  std::string contents;  // as in "float32[1000]"

  bool operator<(const Transfer& other) const {
    return std::tie(tag, peer, contents) < std::tie(other.tag, other.peer, other.contents);
  }
};

// Compares this rank's receives with the sends that its peers announce. Neither waits for that: messages of
// different contents travel under different tags and so never meet. This finds out why they are stuck.
class TransferMatcher {
 public:
  explicit TransferMatcher(const Membership& membership) : membership_(membership) {}

  void record_send(const Transfer& transfer) { add(transfer, 1); }
  void record_receive(const Transfer& transfer) { add(transfer, -1); }
  // A receive from any peer has got its message from `source`.
  void record_source(Transfer transfer, int source);

  // Is a send left over where a receive of something else is? To be called at intervals.
  std::optional<Cause> check();

 private:
  void add(const Transfer& transfer, int count);
  std::optional<Cause> find_mismatch(const Transfer& receive) const;

  const Membership& membership_;
  std::map<Transfer, std::int64_t> surplus_;  // of sends over receives; never 0
  int sightings_ = 0;
};

}  // namespace cgx::control
