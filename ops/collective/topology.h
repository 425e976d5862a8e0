#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/collective/reduction.h"

namespace cgx::collective {

// Consecutive shards, in the order of this host's buffers.
struct ShardRange {
  int begin = 0;
  int end = 0;
};

struct BlockRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

// Who sums what, as seen from one rank.
//
// Each host owns an equal share of every parameter, so that all links carry the same load. Within a host,
// each rank handles an equal part of every share. Hosts of different sizes cut the shares at different
// places; a shard is what lies between two neighbouring cuts, so one rank of each host handles all of it.
//
// Buffers order the shards by the rank of this host that handles them, and then by owning host. That makes
// every message one run of bytes.
class Topology {
 public:
  // A rank of this host, and all that it handles.
  struct Neighbour {
    int rank = 0;
    int member = 0;  // its number on this host
    ShardRange part;
  };

  // A rank of another host that handles some of the same shards as this one.
  struct Partner {
    int rank = 0;
    int host = 0;
    ShardRange theirs;  // of those shards, the ones that its host owns
    ShardRange ours;    // and the ones that this host owns
  };

  // `hosts` lists the ranks of each host. Values are summed in that order.
  Topology(std::vector<std::vector<int>> hosts, int rank);

  // Every rank as a host by itself.
  static Topology flat(int size, int rank);

  int rank() const { return rank_; }
  int host() const { return host_; }
  int host_count() const { return static_cast<int>(hosts_.size()); }
  int size_of_host(int host) const { return static_cast<int>(hosts_[host].size()); }
  int smallest_host() const;
  int shard_count() const { return static_cast<int>(shards_.size()); }
  bool is_flat() const { return shard_count() == host_count(); }
  bool is_even() const {
    return shard_count() == host_count() * smallest_host();
  }  // all hosts are of one size

  std::span<const Neighbour> neighbours() const { return neighbours_; }  // this rank included
  std::span<const Partner> partners() const { return partners_; }        // in order of host

  ShardRange all() const { return {0, shard_count()}; }
  ShardRange part() const { return neighbours_[member_].part; }  // what this rank handles
  ShardRange owned() const { return owned_; }                    // of that, what this host owns

  BlockRange blocks_of(const Parameter& parameter, int shard) const;

 private:
  // A stretch of every parameter, in units of 1 / kShare of a host's share.
  struct Stretch {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };
  static constexpr std::uint64_t kShare = 1 << 16;

  Stretch stretch_of(int host, int member) const;
  ShardRange find(int host, const Stretch& stretch) const;
  void list_shards();
  void find_partners();

  std::vector<std::vector<int>> hosts_;
  int rank_;
  int host_ = 0;
  int member_ = 0;
  std::vector<Stretch> shards_;
  std::vector<Neighbour> neighbours_;
  std::vector<Partner> partners_;
  ShardRange owned_;
};

}  // namespace cgx::collective
