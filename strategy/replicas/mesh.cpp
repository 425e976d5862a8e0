#include "strategy/replicas/mesh.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/text.h"

namespace cgx::strategy {

Mesh plan_mesh(const Partition& hosts, std::optional<std::int64_t> shard_size,
               std::int64_t tensor_parallel_size) {
  std::vector<int> order;
  std::int64_t common = 0;
  std::int64_t largest = 0;
  for (const std::vector<int>& host : hosts) {
    order.insert(order.end(), host.begin(), host.end());
    common = std::gcd(common, std::ssize(host));
    largest = std::max(largest, std::ssize(host));
  }
  const std::int64_t shards =
      shard_size.value_or(common % tensor_parallel_size == 0 ? common / tensor_parallel_size : 1);
  const std::int64_t size = shards * tensor_parallel_size;
  if (std::ssize(order) % size != 0) {
    throw std::invalid_argument(concat(
        "shard_size=", shards, " and tensor_parallel_size=", tensor_parallel_size, " make replicas of ",
        count_of(size, "rank"), ", which do not divide the job's ", order.size(), ". Change one of them"));
  }

  Mesh mesh;
  mesh.has_concurrent_groups = std::max(shards, tensor_parallel_size) < std::ssize(order) && size > 1;
  for (auto first = order.begin(); first != order.end(); first += size)
    std::ranges::sort(mesh.replicas.emplace_back(first, first + size));  // as a process group has them
  std::ranges::sort(mesh.replicas);
  mesh.summary = concat(count_of(mesh.replicas.size(), "replica"), " of ", count_of(shards, "shard"));
  if (!shard_size && size < largest) {
    mesh.summary +=
        concat(". The hosts are uneven, and no larger size divides them all. So a rank holds 1/", size,
               " of the weights and the optimizer's state, where the largest host could give it 1/", largest);
  }
  return mesh;
}

ShardRoute route_shards(const Partition& hosts, const Partition& replicas) {
  const auto spans_hosts = [&](const std::vector<int>& replica) {
    return std::ranges::none_of(hosts, [&](const std::vector<int>& host) {
      return std::ranges::all_of(replica, [&](int rank) { return std::ranges::count(host, rank) > 0; });
    });
  };
  std::vector<std::string> facts;
  if (std::ranges::any_of(replicas, spans_hosts)) facts.emplace_back("a replica on several hosts");
  if (replicas.size() == 1) facts.emplace_back("a single replica");
  return {!facts.empty(), facts};
}

}  // namespace cgx::strategy
