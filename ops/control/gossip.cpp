#include "ops/control/gossip.h"

#include <algorithm>

namespace cgx::control {
namespace {

void add_laggards(Laggards& sum, const Laggards& other) {
  if (other.calls < sum.calls) {
    sum = other;
  } else if (other.calls == sum.calls) {
    if (other.ranks.lowest[0] < sum.ranks.lowest[0]) sum.serial = other.serial;
    sum.ranks.add(other.ranks);
  }
}

}  // namespace

Gossip::Gossip(const Membership& membership, const Tree& tree) : membership_(membership), tree_(tree) {
  for (const int peer : tree.branches()) latest_[peer].laggards.ranks = RankList::of(peer);
}

void Gossip::record(int peer, Heartbeat heartbeat) {
  membership_.require(heartbeat.laggards.ranks);
  if (latest_.contains(peer)) latest_[peer] = std::move(heartbeat);
}

void Gossip::doubt(int peer) {
  if (latest_.contains(peer)) latest_[peer] = {{latest_[peer].laggards.calls, RankList::of(peer)}};
}

std::optional<Laggards> Gossip::short_of(std::uint64_t call) const {
  std::optional<Laggards> sum;
  for (const auto& [peer, heartbeat] : latest_) {
    if (heartbeat.laggards.calls >= call) continue;
    if (sum) {
      add_laggards(*sum, heartbeat.laggards);
    } else {
      sum = heartbeat.laggards;
    }
  }
  return sum;
}

// Only a rank that is waited for can be part of a deadlock, so no other's edge travels.
Heartbeat Gossip::heartbeat_for(int peer, std::uint64_t calls, const WaitEdge& edge) const {
  const int global_rank = membership_.members[membership_.rank].global_rank;
  Heartbeat sum{{calls, RankList::of(membership_.rank), edge.serial}};
  if (edge.awaited != WaitEdge::kNobody) sum.awaited.push_back(edge.awaited);
  bool is_awaited = false;
  for (const auto& [source, heartbeat] : latest_) {
    is_awaited = is_awaited || std::ranges::count(heartbeat.awaited, global_rank) > 0;
    if (!tree_.passes(source, peer)) continue;
    add_laggards(sum.laggards, heartbeat.laggards);
    for (const int rank : heartbeat.awaited) {
      if (std::ranges::count(sum.awaited, rank) == 0) sum.awaited.push_back(rank);
    }
    sum.edges.insert(sum.edges.end(), heartbeat.edges.begin(), heartbeat.edges.end());
  }
  if (is_awaited) sum.edges.push_back({global_rank, edge});
  return sum;
}

}  // namespace cgx::control
