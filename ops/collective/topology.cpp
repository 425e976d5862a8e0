#include "ops/collective/topology.h"

#include <algorithm>
#include <set>

#include "ops/codec/combine.h"

namespace cgx::collective {

Topology::Topology(std::vector<std::vector<int>> hosts, int rank) : hosts_(std::move(hosts)), rank_(rank) {
  while (std::ranges::count(hosts_.at(host_), rank) == 0) ++host_;
  member_ = static_cast<int>(std::ranges::find(hosts_[host_], rank) - hosts_[host_].begin());
  list_shards();
  owned_ = find(host_, stretch_of(host_, member_));
  find_partners();
}

Topology Topology::flat(int size, int rank) {
  std::vector<std::vector<int>> hosts(size);
  for (int each = 0; each < size; ++each) hosts[each] = {each};
  return {std::move(hosts), rank};
}

int Topology::smallest_host() const {
  return static_cast<int>(std::ranges::min(hosts_, {}, &std::vector<int>::size).size());
}

Topology::Stretch Topology::stretch_of(int host, int member) const {
  return {kShare * member / size_of_host(host), kShare * (member + 1) / size_of_host(host)};
}

void Topology::list_shards() {
  std::set<std::uint64_t> cuts = {0};
  for (int host = 0; host < host_count(); ++host) {
    for (int member = 0; member < size_of_host(host); ++member) cuts.insert(stretch_of(host, member).end);
  }
  for (int member = 0; member < size_of_host(host_); ++member) {
    const Stretch stretch = stretch_of(host_, member);
    const int begin = shard_count();
    for (std::uint64_t share = 0; share < kShare * host_count(); share += kShare) {
      for (auto cut = cuts.find(stretch.begin); *cut < stretch.end; ++cut) {
        shards_.push_back({share + *cut, share + *std::next(cut)});
      }
    }
    neighbours_.push_back({hosts_[host_][member], member, {begin, shard_count()}});
  }
}

// The shards of this rank's part that make up `stretch` of that host's share.
ShardRange Topology::find(int host, const Stretch& stretch) const {
  int begin = part().begin + host * (part().end - part().begin) / host_count();
  while (shards_[begin].begin != kShare * host + stretch.begin) ++begin;
  int last = begin;
  while (shards_[last].end != kShare * host + stretch.end) ++last;
  return {begin, last + 1};
}

void Topology::find_partners() {
  const Stretch mine = stretch_of(host_, member_);
  for (int host = 0; host < host_count(); ++host) {
    if (host == host_) continue;
    for (int other = 0; other < size_of_host(host); ++other) {
      const Stretch theirs = stretch_of(host, other);
      const Stretch common = {std::max(mine.begin, theirs.begin), std::min(mine.end, theirs.end)};
      if (common.begin >= common.end) continue;
      partners_.push_back({hosts_[host][other], host, find(host, common), find(host_, common)});
    }
  }
}

BlockRange Topology::blocks_of(const Parameter& parameter, int shard) const {
  const std::uint64_t whole = kShare * host_count();
  // Rounding each parameter differently spreads those of only a few blocks over the ranks.
  const std::uint64_t rounding = codec::mix(parameter.key, 0) % whole;
  const auto block_at = [&](std::uint64_t position) {
    return static_cast<std::int64_t>((parameter.blocks() * position + rounding) / whole);
  };
  return {block_at(shards_[shard].begin), block_at(shards_[shard].end)};
}

}  // namespace cgx::collective
