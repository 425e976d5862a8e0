#pragma once

#include <optional>
#include <vector>

#include "ops/control/membership.h"

namespace cgx::control {

// Whom a rank's monitor talks to. The number of its peers has a bound, and the way between two ranks grows
// with the logarithm of the hosts.
//
// A host's first rank is its leader, and the others hang below it, so one copy of a message leaves the host.
// If there is one host, every rank acts as a leader. The first leaders are the roots, which all talk to each
// other: in a small group a message makes one hop. The other leaders hang below them. The connections to a
// rank's parent, its children and the other roots are its branches, and between any two ranks they form one
// way.
class Tree {
 public:
  // The most roots, and the most children that a rank has on its own host and on others.
  static constexpr int kFanOut = 8;

  explicit Tree(const Membership& membership);

  std::optional<int> parent() const { return parent_; }
  const std::vector<int>& children() const { return children_; }
  const std::vector<int>& roots() const { return roots_; }
  const std::vector<int>& branches() const { return branches_; }

  // The branches, and the witnesses. A leader that hears nothing from its parent could not tell which of the
  // two is cut off, so it also exchanges heartbeats with the leaders beside it.
  std::vector<int> peers() const;

  bool is_branch(int peer) const;

  // Whether this rank passes what it hears from one peer on to the other.
  bool passes(int from, int to) const;

  // Whether any news has to pass through that member.
  bool relays(int member) const { return relays_[member]; }

  // The longest way between two ranks.
  int hops() const { return hops_; }

  // The most branches that lead from any one host to others.
  int most_remote_branches() const { return most_remote_branches_; }

 private:
  bool is_root(int member) const;

  std::optional<int> parent_;
  std::vector<int> children_;
  std::vector<int> roots_;
  std::vector<int> branches_;
  std::vector<int> witnesses_;
  std::vector<bool> relays_;
  int hops_ = 0;
  int most_remote_branches_ = 0;
};

}  // namespace cgx::control
