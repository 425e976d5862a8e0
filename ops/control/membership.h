#pragma once

#include <span>
#include <string>
#include <tuple>
#include <vector>

namespace cgx::control {

// Some members of a group, in a size that does not grow with it: the lowest few, and how many there are.
struct RankList {
  std::vector<int> lowest{};
  int count = 0;

  static RankList of(int rank) { return {{rank}, 1}; }
  void add(const RankList& others);

  bool operator==(const RankList&) const = default;
  auto fields() { return std::tie(lowest, count); }
};

// The members of a group. Code counts ranks within the group; messages give the global ranks that users know.
struct Membership {
  struct Member {
    int global_rank = 0;
    std::string host{};     // empty until the member has been heard from
    std::string machine{};  // see machine_id
  };

  std::string name;  // torch's, such as "0"
  bool is_default = false;
  int rank = 0;
  std::vector<Member> members;

  int size() const { return static_cast<int>(members.size()); }

  std::vector<int> global_ranks() const;

  // For what a peer has sent. These throw MalformedRecord unless it names members, and at least one.
  void require(int member) const;
  void require(const RankList& ranks) const;

  // The ranks of each host, both in order of rank.
  std::vector<std::vector<int>> hosts() const;

  // As in "rank 3 (node1)", or "rank 2 (node0), rank 3 (node1) and 9 more".
  std::string describe(std::span<const int> ranks) const;
  std::string describe(const RankList& ranks) const;
  std::string describe(int member) const { return describe(RankList::of(member)); }

  // As in "the default group" or "group 2 [0, 4]".
  std::string describe_group() const;
};

}  // namespace cgx::control
