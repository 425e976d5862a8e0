#pragma once

// Lays a job's ranks out for sharding: within a host where it can, so that only replicas are far apart.

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace cgx::strategy {

// The ranks of each host, or of each replica.
using Partition = std::vector<std::vector<int>>;

struct Mesh {
  Partition replicas;
  std::string summary;
  bool has_concurrent_groups = false;  // as one with several dimensions has
};

// Without a `shard_size`, it is the largest that divides all hosts. Throws std::invalid_argument.
Mesh plan_mesh(const Partition& hosts, std::optional<std::int64_t> shard_size,
               std::int64_t tensor_parallel_size);

// Which of FSDP's calls is compressed. If each of several replicas lies within a host, that is the all-reduce
// between them. Otherwise it is the reduce-scatter, and whole gradients are averaged over all ranks at once.
struct ShardRoute {
  bool takes_reduce_scatter = false;
  std::vector<std::string> facts;  // that make it so, by their names in the table of refusals

  auto fields() { return std::tie(takes_reduce_scatter, facts); }
};

ShardRoute route_shards(const Partition& hosts, const Partition& replicas);

}  // namespace cgx::strategy
