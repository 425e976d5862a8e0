// bits="auto", on made-up times.

#include "strategy/gradients/bit_chooser.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>

namespace cgx::strategy {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::Ge;
using testing::HasSubstr;
using testing::Not;

// A step's wait for the link, where its compute takes 1.
using Link = std::function<double(int bits, int step)>;

// The backward pass hides `hidden` of it.
Link steady(double per_bit, double hidden = 0) {
  return [=](int bits, int /*step*/) { return std::max(0.0, per_bit * bits - hidden); };
}

// Returns each step's bits. As in a run, the times arrive late and in fours, and the first step has none.
std::vector<int> train(BitChooser& chooser, int steps, const Link& link) {
  std::vector<int> used;
  int observed = 0;
  for (int step = 0; step < steps; ++step) {
    for (; step % 4 == 1 && observed < step - 1; ++observed) {
      const Breakdown::Seconds seconds{.compute = 1, .link = link(used[observed], observed)};
      chooser.observe(used[observed], observed == 0 ? std::nullopt : std::optional(seconds));
    }
    used.push_back(chooser.next_bits());
  }
  return used;
}

int choice_on(const Link& link) {
  BitChooser chooser(false);
  train(chooser, 30, link);
  return chooser.choice().value_or(BitChooser::Choice()).bits;
}

TEST(BitChooser, TakesTheMostExactSettingThatCostsNoTime) {
  EXPECT_EQ(choice_on(steady(0.0001)), 32);
  EXPECT_EQ(choice_on(steady(0.02, 0.2)), 8);
  EXPECT_EQ(choice_on(steady(0.05, 0.2)), 4);
}

TEST(BitChooser, GivesUpBitsOnlyForATenthOfAStep) {
  EXPECT_EQ(choice_on(steady(0.06)), 4);       // 2 bits gain 9.7 %
  EXPECT_EQ(choice_on(steady(0.065)), 2);      // 10.3 %
  EXPECT_EQ(choice_on(steady(0.2, 0.55)), 3);  // 16 %, and 2 bits a further 5 %
  EXPECT_EQ(choice_on(steady(1)), 2);
}

TEST(BitChooser, IsNotMisledByABusySpell) {
  for (int begin = 0; begin < 24; ++begin) {
    for (int end = begin + 1; end <= begin + 12; ++end) {
      const Link link = [=](int /*bits*/, int step) { return begin <= step && step < end ? 3.0 : 0.15; };
      EXPECT_GE(choice_on(link), 4) << "steps " << begin << " to " << end;
    }
  }
}

TEST(BitChooser, IsNotMisledByJitterAndSeesAClearGainThroughIt) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const auto jitter = [&] { return 0.15 * static_cast<double>(random()) / std::mt19937::max(); };
    EXPECT_GE(choice_on([&](int /*bits*/, int /*step*/) { return 0.1 + jitter(); }), 4) << "seed " << seed;
    EXPECT_EQ(choice_on([&](int bits, int /*step*/) { return bits + jitter(); }), 2) << "seed " << seed;
  }
}

TEST(BitChooser, DoesNotTryWhatCannotWin) {
  BitChooser slow(false);
  EXPECT_THAT(train(slow, 30, steady(1)), Not(Contains(32)));
  BitChooser fast(false);
  EXPECT_THAT(train(fast, 30, steady(0.02)), Each(Ge(4)));
}

TEST(BitChooser, SaysWhatFewerBitsCost) {
  BitChooser slow(false);
  train(slow, 30, steady(1));
  EXPECT_THAT(slow.take_notice(),
              AllOf(HasSubstr("chose 2 bits"), HasSubstr("% of held-out loss"), HasSubstr("pass bits=2")));
  EXPECT_EQ(slow.take_notice(), "");

  BitChooser usual(false);
  train(usual, 30, steady(0.05, 0.2));
  EXPECT_THAT(usual.take_notice(), AllOf(Not(HasSubstr("loss")), HasSubstr("pass no bits")));
}

TEST(BitChooser, FollowsALinkThatChanges) {
  BitChooser chooser(false);
  const std::vector<int> used =
      train(chooser, 120, [](int bits, int step) { return (step < 60 ? 1 : 0.0001) * bits; });
  EXPECT_EQ(used[59], 2);
  EXPECT_EQ(used.back(), 32);
}

TEST(BitChooser, GoesOnFromACheckpointsChoice) {
  BitChooser chooser(false);
  chooser.resume({.bits = 3, .link_seconds = 3});
  EXPECT_THAT(train(chooser, 100, steady(1)), Each(3));
  EXPECT_THAT(chooser.take_notice(), AllOf(HasSubstr("checkpoint's 3 bits"), HasSubstr("held-out loss")));
}

}  // namespace
}  // namespace cgx::strategy
