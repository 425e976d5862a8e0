#include "strategy/replicas/mesh.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "environments/libraries.h"
#include "ops/group/gpu/kernel.h"

namespace cgx::strategy {

std::vector<Ranks> hosts_of(const adapter::ProcessGroupPtr& process_group) {
  return c10::fmap(adapter::group_of(*process_group)->membership().hosts(),
                   [](const std::vector<int>& ranks) { return Ranks(ranks.begin(), ranks.end()); });
}

std::tuple<std::vector<Ranks>, std::string> plan_mesh(const adapter::ProcessGroupPtr& process_group,
                                                      std::optional<std::int64_t> shard_size,
                                                      std::int64_t tensor_parallel_size) {
  Ranks order;
  std::int64_t common = 0;
  std::int64_t largest = 0;
  for (const Ranks& host : hosts_of(process_group)) {
    order.insert(order.end(), host.begin(), host.end());
    common = std::gcd(common, std::ssize(host));
    largest = std::max(largest, std::ssize(host));
  }
  const std::int64_t shards =
      shard_size.value_or(common % tensor_parallel_size == 0 ? common / tensor_parallel_size : 1);
  const std::int64_t size = shards * tensor_parallel_size;
  TORCH_CHECK_VALUE(std::ssize(order) % size == 0, "shard_size=", shards,
                    " and tensor_parallel_size=", tensor_parallel_size, " make replicas of ",
                    count_of(size, "rank"), ", which do not divide the job's ", order.size(),
                    ". Change one of them");

  // A mesh with several dimensions has groups that run at once.
  if (std::max(shards, tensor_parallel_size) < std::ssize(order) && size > 1 && group::host_has_gpus())
    environments::order_nccl_launches();

  std::vector<Ranks> replicas;
  for (auto first = order.begin(); first != order.end(); first += size)
    std::ranges::sort(replicas.emplace_back(first, first + size));  // as a process group has them
  std::ranges::sort(replicas);
  std::string text = concat(count_of(replicas.size(), "replica"), " of ", count_of(shards, "shard"));
  if (!shard_size && size < largest) {
    text +=
        concat(". The hosts are uneven, and no larger size divides them all. So a rank holds 1/", size,
               " of the weights and the optimizer's state, where the largest host could give it 1/", largest);
  }
  return {replicas, text};
}

}  // namespace cgx::strategy
