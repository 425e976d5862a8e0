#include "ops/control/tree.h"

#include <algorithm>

namespace cgx::control {

Tree::Tree(const Membership& membership) : relays_(membership.size()) {
  std::vector<std::vector<int>> hosts = membership.hosts();
  const bool one_host = hosts.size() == 1;
  if (one_host) {
    hosts.clear();
    for (int rank = 0; rank < membership.size(); ++rank) hosts.push_back({rank});
  }

  std::vector<int> depths(membership.size());
  const auto hang = [&](int child, int parent) {
    depths[child] = depths[parent] + 1;
    relays_[parent] = true;
    if (child == membership.rank) parent_ = parent;
    if (parent == membership.rank) children_.push_back(child);
  };
  const auto host_count = static_cast<int>(hosts.size());
  for (int host = 0; host < host_count; ++host) {
    const std::vector<int>& ranks = hosts[host];
    if (host < kFanOut) {
      roots_.push_back(ranks[0]);
    } else {
      hang(ranks[0], hosts[host / kFanOut - 1][0]);
      if (ranks[0] == membership.rank) witnesses_.push_back(hosts[host - 1][0]);
      if (hosts[host - 1][0] == membership.rank) witnesses_.push_back(ranks[0]);
    }
    for (int member = 1; member < std::ssize(ranks); ++member)
      hang(ranks[member], ranks[(member - 1) / kFanOut]);
  }

  branches_ = parent_ ? std::vector{*parent_} : roots_;
  std::erase(branches_, membership.rank);
  branches_.insert(branches_.end(), children_.begin(), children_.end());
  hops_ = 2 * std::ranges::max(depths) + 1;
  most_remote_branches_ = one_host ? 0 : std::min(host_count, 2 * kFanOut) - 1;
}

std::vector<int> Tree::peers() const {
  std::vector<int> peers = branches_;
  peers.insert(peers.end(), witnesses_.begin(), witnesses_.end());
  return peers;
}

bool Tree::is_branch(int peer) const {
  return std::ranges::count(branches_, peer) > 0;
}

bool Tree::is_root(int member) const {
  return std::ranges::count(roots_, member) > 0;
}

bool Tree::passes(int from, int to) const {
  return from != to && is_branch(from) && is_branch(to) && !(is_root(from) && is_root(to));
}

}  // namespace cgx::control
