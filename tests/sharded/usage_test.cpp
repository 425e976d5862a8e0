// Ranks that route their samples through any parameters end with the gradients that one process would have.

#include "strategy/replicas/usage.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace cgx::strategy {
namespace {

using Parameters = Usage::Parameters;
using Set = std::set<std::int64_t>;

const Parameters kAll = {0, 1, 2, 3};

Parameters without(Parameters parameters, const Set& others) {
  std::erase_if(parameters, [&](std::int64_t each) { return others.contains(each); });
  return parameters;
}

TEST(Usage, LeavesAGradientExactlyWhereSomeRankHasOne) {
  std::mt19937 random(1);
  std::array<Usage, 3> ranks;
  for (int step = 0; step < 2000; ++step) {
    Set expected;
    if (random() % 4 == 0) expected.insert(0);  // a gradient that the program has kept
    Set held = expected;
    for (auto passes = 1 + random() % 3; passes > 0; --passes) {
      for (Usage& rank : ranks) {
        const bool is_void = random() % 4 == 0;
        Parameters reached;
        std::ranges::sample(kAll, std::back_inserter(reached), static_cast<int>(random() % 3), random);
        rank.see_forward(0);
        if (is_void) rank.begin_void({});
        EXPECT_EQ(rank.fill(0, kAll, reached, without(kAll, held)),
                  without(kAll, {reached.begin(), reached.end()}));
        rank.end_void();
        rank.end_pass();
        if (!is_void) expected.insert(reached.begin(), reached.end());
      }
      held = {kAll.begin(), kAll.end()};
    }
    Parameters used;
    for (const Usage& rank : ranks) std::ranges::copy(rank.used(), std::back_inserter(used));
    for (Usage& rank : ranks)
      ASSERT_EQ(rank.end_step(rank.has_doubts() ? used : Parameters()), without(kAll, expected)) << step;
  }
}

TEST(Usage, GivesNothingToAModuleThatHasNotRun) {
  Usage usage;
  usage.see_forward(0);
  usage.end_pass();
  EXPECT_EQ(usage.fill(0, kAll, {}, kAll), Parameters());
  EXPECT_FALSE(usage.has_doubts());
}

TEST(Usage, KeepsWhatUnreducedPassesHaveUsedBeforeAVoidOne) {
  Usage usage;
  usage.begin_void({1});
  usage.fill(0, kAll, {1, 2}, kAll);
  EXPECT_EQ(usage.end_step({}), (Parameters{0, 2, 3}));
}

}  // namespace
}  // namespace cgx::strategy
