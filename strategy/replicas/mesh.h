#pragma once

// Lays a job's ranks out for sharding: within a host where it can, so that only replicas are far apart.

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ops/c10d/bindings.h"

namespace cgx::strategy {

using Ranks = std::vector<std::int64_t>;

std::vector<Ranks> hosts_of(const adapter::ProcessGroupPtr& process_group);

// Returns the ranks of each replica, and a line for the summary.
std::tuple<std::vector<Ranks>, std::string> plan_mesh(const adapter::ProcessGroupPtr& process_group,
                                                      std::optional<std::int64_t> shard_size,
                                                      std::int64_t tensor_parallel_size);

}  // namespace cgx::strategy
