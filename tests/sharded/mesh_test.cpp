// How ranks are laid out for sharding, and which of FSDP's calls is then compressed.

#include "strategy/replicas/mesh.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace cgx::strategy {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Mesh, KeepsEachReplicaWithinAHostWhereverItsRanksAre) {
  const Partition hosts = {{0, 2}, {1, 3, 4, 5}};
  const Mesh mesh = plan_mesh(hosts, std::nullopt, 1);
  EXPECT_EQ(mesh.replicas, (Partition{{0, 2}, {1, 3}, {4, 5}}));
  EXPECT_THAT(mesh.summary, testing::ContainsRegex("3 replicas of 2 shards.*could give it 1/4"));
  EXPECT_TRUE(mesh.has_concurrent_groups);
  EXPECT_FALSE(route_shards(hosts, mesh.replicas).takes_reduce_scatter);
  EXPECT_THAT(plan_mesh(hosts, std::nullopt, 2).summary, HasSubstr("3 replicas of 1 shard"));
}

TEST(Mesh, TakesAGivenSizeIfThatDividesTheJob) {
  const Partition hosts = {{0, 1}, {2, 3}};
  for (const int size : {1, 4}) EXPECT_FALSE(plan_mesh(hosts, size, 1).has_concurrent_groups);
  EXPECT_THAT([&] { plan_mesh(hosts, 3, 1); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("do not divide the job's 4")));
}

TEST(Mesh, HasItsReduceScatterCompressedIfThatCrossesHostsOrIsTheOnlyCall) {
  EXPECT_THAT(route_shards({{0, 1}}, {{0, 1}}).facts, ElementsAre("a single replica"));
  const ShardRoute route = route_shards({{0, 1, 2}, {3}}, {{0, 1}, {2, 3}});
  EXPECT_TRUE(route.takes_reduce_scatter);
  EXPECT_THAT(route.facts, ElementsAre("a replica on several hosts"));
}

}  // namespace
}  // namespace cgx::strategy
