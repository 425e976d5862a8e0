#include "ops/control/liveness.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/text.h"

namespace cgx::control {
namespace {

// A process that ends by os._exit says no goodbye. If it had done its part of a call,
// the rest of us finish ours within this time.
constexpr Duration kTimeToFinish = std::chrono::seconds(4);

// Heartbeats come at least once a second.
constexpr Duration kOverdue = std::chrono::seconds(2);

// TCP doubles its pause at every retry. So a connection can stay still for as long again as an outage lasted,
// and only after so many timeouts is it taken for broken.
constexpr int kTimeoutsToStall = 3;

}  // namespace

Liveness::Liveness(const Membership& membership, const Tree& tree, Duration timeout)
    : membership_(membership), tree_(tree), timeout_(timeout), states_(membership.size()) {
  for (const int peer : tree.peers()) peers_[peer] = {};
}

void Liveness::heard(int peer, Duration now) {
  if (states_[peer].has_ended()) return;
  Observation& seen = peers_[peer];
  seen.heard = seen.answered = now;
  seen.is_connected = true;
}

void Liveness::answered(int peer, Duration now) {
  if (peers_.contains(peer)) peers_[peer].answered = now;
}

bool Liveness::follow(int member, Duration now) {
  if (member == membership_.rank || states_[member].has_ended()) return false;
  return peers_.try_emplace(member, Observation{now, now, false}).second;
}

std::vector<int> Liveness::quiet_peers(Duration now) const {
  std::vector<int> quiet;
  for (const auto& [peer, seen] : peers_) {
    if (now - seen.heard > kOverdue) quiet.push_back(peer);
  }
  return quiet;
}

std::vector<PresenceChanged> Liveness::observe(Duration now) {
  std::vector<PresenceChanged> news;
  for (auto& [peer, seen] : peers_) {
    const Presence presence = now - seen.answered > timeout_                   ? Presence::kSilent
                              : now - seen.heard > kTimeoutsToStall * timeout_ ? Presence::kStalled
                                                                               : Presence::kPresent;
    if (presence == seen.presence) continue;
    // A connection that cannot be made says less of a member than the tree does, as long as that is whole.
    const auto cuts_tree = [this](Presence lost) { return any_relay_is(lost); };
    constexpr std::array kLost = {Presence::kSilent, Presence::kLeft, Presence::kDied};
    if (!seen.is_connected && std::ranges::none_of(kLost, cuts_tree)) continue;
    seen.presence = presence;
    news.push_back({peer, presence});
  }
  return news;
}

void Liveness::record(const PresenceChanged& news, Duration now) {
  membership_.require(news.rank);
  MemberState& state = states_[news.rank];
  if (state.has_ended()) {
    state.calls = std::min(state.calls, news.calls);  // only its branches know the count of a rank that died
    return;
  }
  state = {news.presence, now, news.calls, news.reason};
  if (!state.has_ended()) return;
  ++ended_;
  peers_.erase(news.rank);
}

bool Liveness::any_relay_is(Presence presence) const {
  for (int member = 0; member < membership_.size(); ++member) {
    if (tree_.relays(member) && states_[member].presence == presence) return true;
  }
  return false;
}

bool Liveness::has_relay_left() const {
  return ended_ > 0 && any_relay_is(Presence::kLeft);
}

bool Liveness::is_out_of_sight(int member) const {
  const auto entry = peers_.find(member);
  return entry != peers_.end() && !entry->second.is_connected && has_relay_left();
}

template <typename Predicate>
std::vector<int> Liveness::needed_by(const Wait& wait, Predicate predicate) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < membership_.size(); ++rank) {
    const bool needed = wait.peer == Wait::kAnyPeer ? rank != membership_.rank : rank == wait.peer;
    if (needed && predicate(states_[rank])) ranks.push_back(rank);
  }
  return ranks;
}

// A death comes first: those that left may have done so because of it.
std::optional<Cause> Liveness::describe_ending(const std::vector<int>& ranks) const {
  if (ranks.empty()) return std::nullopt;
  std::vector<int> dead = ranks;
  std::erase_if(dead, [this](int rank) { return states_[rank].presence != Presence::kDied; });
  if (!dead.empty()) {
    return Cause{FaultKind::kDied, membership_.describe(dead) +
                                       " died. Look at its log, and for an out-of-memory kill on its host"};
  }
  const std::string& reason = states_[ranks[0]].reason;
  return Cause{FaultKind::kLeft,
               membership_.describe(ranks) + " exited or destroyed the group without taking part. " +
                   (reason.empty() ? "Look for an error in its log, or for a call that it skips"
                                   : "Before that: " + reason)};
}

std::optional<Cause> Liveness::check_departures(std::uint64_t call) const {
  if (ended_ == 0) return std::nullopt;
  return describe_ending(
      needed_by({}, [&](const MemberState& state) { return state.has_ended() && state.calls < call; }));
}

// Whether several peers are out of reach, and no other host is within it.
bool Liveness::is_cut_off(Duration now) const {
  const Membership::Member& own = membership_.members[membership_.rank];
  int unheard = 0;
  for (const auto& [peer, seen] : peers_) {
    const Membership::Member& other = membership_.members[peer];
    const bool is_neighbour = other.host == own.host && other.machine == own.machine;
    if (is_neighbour && tree_.most_remote_branches() > 0) continue;
    if (now - seen.answered < timeout_ / 2) return false;
    ++unheard;
  }
  return unheard > 1;
}

std::optional<Cause> Liveness::check_silence(const Wait& wait, Duration now) const {
  const auto those = [&](Presence presence) {
    return needed_by(wait, [=](const MemberState& state) { return state.presence == presence; });
  };
  if (const std::vector<int> silent = those(Presence::kSilent); !silent.empty()) {
    const std::string duration = " for " + describe_duration(timeout_) + " (CGX_LIVENESS_TIMEOUT). ";
    if (is_cut_off(now)) {
      return Cause{FaultKind::kUnresponsive,
                   membership_.describe(membership_.rank) +
                       " is cut off, or all the others are frozen: it has heard nothing" + duration +
                       "Check its host and the network"};
    }
    return Cause{FaultKind::kUnresponsive, membership_.describe(silent) +
                                               (silent.size() > 1 ? " are" : " is") +
                                               " frozen or cut off: nothing heard" + duration +
                                               "Check the process, its host and the network"};
  }
  const std::vector<int> stalled = those(Presence::kStalled);
  if (stalled.empty()) return std::nullopt;
  return Cause{FaultKind::kUnresponsive,
               "the connection to " + membership_.describe(stalled) + " has carried nothing for " +
                   describe_duration(kTimeoutsToStall * timeout_) +
                   ", though a new one is answered. Look for a firewall that drops connections"};
}

std::optional<Cause> Liveness::check(const Wait& wait, Duration since, Duration now) const {
  const auto long_gone = [&](const MemberState& state) {
    return state.has_ended() && now - std::max(state.since, since) > kTimeToFinish;
  };
  const auto dead = needed_by(
      wait, [&](const MemberState& state) { return state.presence == Presence::kDied && long_gone(state); });
  if (!dead.empty()) return describe_ending(dead);
  if (wait.call == 0 && needed_by(wait, std::not_fn(long_gone)).empty()) return explain(wait);
  return check_silence(wait, now);
}

// Any rank may serve the store, so one that is lost matters even if it is no member.
std::optional<Cause> Liveness::check_members(const std::vector<int>& ranks, bool failed, Duration now) const {
  const auto ended = needed_by({}, [&](const MemberState& state) {
    const bool matters = state.presence == Presence::kDied ||
                         (state.presence == Presence::kLeft &&
                          (failed || std::ranges::count(ranks, &state - states_.data()) > 0));
    return matters && (failed || now - state.since > kTimeToFinish);
  });
  return ended.empty() ? check_silence({}, now) : describe_ending(ended);
}

std::optional<Cause> Liveness::explain(const Wait& wait) const {
  return describe_ending(needed_by(wait, [&](const MemberState& state) {
    return state.presence == Presence::kDied || (state.presence == Presence::kLeft && wait.call == 0);
  }));
}

}  // namespace cgx::control
