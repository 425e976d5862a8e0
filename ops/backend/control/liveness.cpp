#include "ops/backend/control/liveness.h"

#include <algorithm>

namespace cgx::control {
namespace {

// A process that ends by os._exit, as multiprocessing's children do, says no goodbye. If it had done its
// part of a call, the rest of us finish ours within this time.
constexpr Liveness::Time kTimeToFinish = std::chrono::seconds(4);

}  // namespace

void Liveness::said_goodbye(int peer, std::string reason) {
  peers_[peer].state = State::kLeft;
  peers_[peer].reason = std::move(reason);
  ++ended_;
}

void Liveness::disconnected(int peer, Time now) {
  if (peers_[peer].state != State::kPresent) return;
  peers_[peer].state = State::kDied;
  peers_[peer].heard = now;
  ++ended_;
}

template <typename Predicate>
std::vector<int> Liveness::peers_of(const Wait& wait, Predicate predicate) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    const bool needed = wait.peer == Wait::kAnyPeer ? rank != roster_.rank : rank == wait.peer;
    if (needed && predicate(peers_[rank])) ranks.push_back(rank);
  }
  return ranks;
}

// A death comes first: those that left may have done so because of it.
std::optional<std::string> Liveness::describe_ending(const std::vector<int>& ranks) const {
  if (ranks.empty()) return std::nullopt;
  std::vector<int> dead = ranks;
  std::erase_if(dead, [this](int rank) { return peers_[rank].state != State::kDied; });
  if (!dead.empty()) {
    return roster_.describe(dead) + " died. Look at its log, and for an out-of-memory kill on its host";
  }
  const std::string& reason = peers_[ranks[0]].reason;
  return roster_.describe(ranks) + " exited or destroyed the group without taking part. " +
         (reason.empty() ? "Look for an error in its log, or for a call that it skips"
                         : "Before that: " + reason);
}

std::optional<std::string> Liveness::check_departures(std::uint64_t call) const {
  if (ended_ == 0) return std::nullopt;
  return describe_ending(peers_of({}, [&](const Peer& peer) {
    const bool count_is_final =
        peer.state == State::kLeft || (peer.state == State::kDied && calls_are_announced_);
    return count_is_final && peer.calls < call;
  }));
}

std::optional<std::string> Liveness::check(const Wait& wait, Time since, Time now) const {
  const bool needs_everyone = wait.call != 0;
  const auto dead = peers_of(wait, [&](const Peer& peer) {
    return peer.state == State::kDied && now - std::max(peer.heard, since) > kTimeToFinish;
  });
  if (!dead.empty()) return describe_ending(dead);
  if (!needs_everyone &&
      peers_of(wait, [](const Peer& peer) { return peer.state != State::kLeft; }).empty() &&
      now - since > kTimeToFinish) {
    return explain(wait);
  }

  const auto silent = peers_of(
      wait, [&](const Peer& peer) { return peer.state == State::kPresent && now - peer.heard > timeout_; });
  if (!silent.empty()) {
    return roster_.describe(silent) + " is frozen or cut off: nothing has come from it for " +
           describe(timeout_) + " (CGX_LIVENESS_TIMEOUT). Check that process, its host and the network";
  }
  if (now - since > wait.timeout) {
    return "the timeout of " + describe(wait.timeout) + " ran out while " + roster_.describe(roster_.rank) +
           " waited for " + describe_awaited(wait) +
           ". If that is only slow, give the group a longer timeout";
  }
  return std::nullopt;
}

std::optional<std::string> Liveness::explain(const Wait& wait) const {
  return describe_ending(peers_of(wait, [&](const Peer& peer) {
    return peer.state == State::kDied || (peer.state == State::kLeft && wait.call == 0);
  }));
}

std::string Liveness::describe_awaited(const Wait& wait) const {
  if (wait.call == 0) return wait.peer == Wait::kAnyPeer ? "any rank" : roster_.describe(wait.peer);
  const auto behind = peers_of(wait, [&](const Peer& peer) { return peer.calls < wait.call; });
  if (behind.empty()) return "the transfer, which every rank has started";
  return roster_.describe(behind) + ", which has not made the call";
}

}  // namespace cgx::control
