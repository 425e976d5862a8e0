#include "ops/control/liveness.h"

#include <algorithm>
#include <functional>

#include "base/text.h"

namespace cgx::control {
namespace {

// A process that ends by os._exit says no goodbye. If it had done its part of a call,
// the rest of us finish ours within this time.
constexpr Duration kTimeToFinish = std::chrono::seconds(4);

}  // namespace

void Liveness::said_goodbye(int peer, std::string reason) {
  peers_[peer].presence = Presence::kLeft;
  peers_[peer].reason = std::move(reason);
  ++ended_;
}

void Liveness::disconnected(int peer, Duration now) {
  if (peers_[peer].presence != Presence::kPresent) return;
  peers_[peer].presence = Presence::kDied;
  peers_[peer].heard = now;
  ++ended_;
}

template <typename Predicate>
std::vector<int> Liveness::peers_of(const Wait& wait, Predicate predicate) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < membership_.size(); ++rank) {
    const bool needed = wait.peer == Wait::kAnyPeer ? rank != membership_.rank : rank == wait.peer;
    if (needed && predicate(peers_[rank])) ranks.push_back(rank);
  }
  return ranks;
}

// A death comes first: those that left may have done so because of it.
std::optional<Cause> Liveness::describe_ending(const std::vector<int>& ranks) const {
  if (ranks.empty()) return std::nullopt;
  std::vector<int> dead = ranks;
  std::erase_if(dead, [this](int rank) { return peers_[rank].presence != Presence::kDied; });
  if (!dead.empty()) {
    return Cause{FaultKind::kDied, membership_.describe(dead) +
                                       " died. Look at its log, and for an out-of-memory kill on its host"};
  }
  const std::string& reason = peers_[ranks[0]].reason;
  return Cause{FaultKind::kLeft,
               membership_.describe(ranks) + " exited or destroyed the group without taking part. " +
                   (reason.empty() ? "Look for an error in its log, or for a call that it skips"
                                   : "Before that: " + reason)};
}

std::optional<Cause> Liveness::check_departures(std::uint64_t call) const {
  if (ended_ == 0) return std::nullopt;
  return describe_ending(peers_of({}, [&](const Peer& peer) {
    const bool count_is_final =
        peer.presence == Presence::kLeft || (peer.presence == Presence::kDied && calls_are_announced_);
    return count_is_final && peer.calls < call;
  }));
}

std::optional<Cause> Liveness::check_silence(const Wait& wait, Duration now) const {
  const auto silent = peers_of(wait, [&](const Peer& peer) {
    return peer.presence == Presence::kPresent && now - peer.heard > timeout_;
  });
  if (silent.empty()) return std::nullopt;
  const std::string duration = " for " + describe_duration(timeout_) + " (CGX_LIVENESS_TIMEOUT). ";
  if (silent.size() > 1 && std::ssize(silent) == membership_.size() - 1) {
    return Cause{FaultKind::kUnresponsive,
                 membership_.describe(membership_.rank) +
                     " is cut off, or all the others are frozen: it has heard nothing" + duration +
                     "Check its host and the network"};
  }
  return Cause{FaultKind::kUnresponsive, membership_.describe(silent) + (silent.size() > 1 ? " are" : " is") +
                                             " frozen or cut off: nothing heard" + duration +
                                             "Check the process, its host and the network"};
}

std::optional<Cause> Liveness::check(const Wait& wait, Duration since, Duration now) const {
  const auto long_gone = [&](const Peer& peer) {
    return peer.presence != Presence::kPresent && now - std::max(peer.heard, since) > kTimeToFinish;
  };
  const auto dead =
      peers_of(wait, [&](const Peer& peer) { return peer.presence == Presence::kDied && long_gone(peer); });
  if (!dead.empty()) return describe_ending(dead);
  if (wait.call == 0 && peers_of(wait, std::not_fn(long_gone)).empty()) return explain(wait);
  if (auto silence = check_silence(wait, now)) return silence;
  if (now - since > wait.timeout) {
    return Cause{FaultKind::kTimeout, "the timeout of " + describe_duration(wait.timeout) +
                                          " ran out while " + membership_.describe(membership_.rank) +
                                          " waited for " + describe_awaited(wait) +
                                          ". If that is only slow, give the group a longer timeout"};
  }
  return std::nullopt;
}

// Any rank may serve the store, so one that is lost matters even if it is no member.
std::optional<Cause> Liveness::check_members(const std::vector<int>& ranks, bool failed, Duration now) const {
  const auto ended = peers_of({}, [&](const Peer& peer) {
    const bool matters = peer.presence == Presence::kDied ||
                         (peer.presence == Presence::kLeft &&
                          (failed || std::ranges::count(ranks, &peer - peers_.data()) > 0));
    return matters && (failed || now - peer.heard > kTimeToFinish);
  });
  return ended.empty() ? check_silence({}, now) : describe_ending(ended);
}

std::optional<Cause> Liveness::explain(const Wait& wait) const {
  return describe_ending(peers_of(wait, [&](const Peer& peer) {
    return peer.presence == Presence::kDied || (peer.presence == Presence::kLeft && wait.call == 0);
  }));
}

std::vector<int> Liveness::awaited(const Wait& wait) const {
  if (wait.call == 0) return wait.peer == Wait::kAnyPeer ? std::vector<int>() : std::vector{wait.peer};
  return peers_of(wait, [&](const Peer& peer) { return peer.calls < wait.call; });
}

std::string Liveness::describe_awaited(const Wait& wait) const {
  if (wait.call == 0) return wait.peer == Wait::kAnyPeer ? "any rank" : membership_.describe(wait.peer);
  const std::vector<int> behind = awaited(wait);
  if (behind.empty()) return "the transfer, which every rank has started";
  return membership_.describe(behind) + (behind.size() > 1 ? ", which have" : ", which has") +
         " not made the call";
}

}  // namespace cgx::control
