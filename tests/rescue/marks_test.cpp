// What a mark copies, and when a fit can go back to it.

#include "strategy/rescue/marks.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace cgx::strategy {
namespace {

using enum Marks::Moment;

Marks::Plan mark(Marks& marks, Marks::Moment moment, bool moves_amid_step = false) {
  const Marks::Plan plan = marks.plan(moment, moves_amid_step);
  marks.settle();
  return plan;
}

TEST(Marks, CopyAllWeightsOnlyOutsideStepsOrWhereAFaultCanComeAmidTheMoves) {
  for (const bool is_manual : {false, true}) {
    Marks marks(0);
    EXPECT_EQ(mark(marks, kBeforeStep, is_manual).copies_all, is_manual);
    marks.commit();
    EXPECT_EQ(marks.can_roll_back(), is_manual);
    EXPECT_FALSE(mark(marks, kBeforeHooksOfBatch, is_manual).copies_all);
    EXPECT_TRUE(marks.can_roll_back());
    for (const Marks::Moment moment : {kBeforeValidation, kAfterBatches, kAfterEpoch}) {
      const Marks::Plan plan = mark(marks, moment, is_manual);
      EXPECT_TRUE(plan.copies_all && plan.is_on_cpu && !plan.is_deep);
    }
  }
}

TEST(Marks, CountOnlyOnceTheirCopyIsWhole) {
  Marks marks(40);
  marks.plan(kBeforeStep, false);
  EXPECT_FALSE(marks.can_roll_back());
  EXPECT_EQ(mark(marks, kBeforeStep).number, 41);
  marks.commit();
  EXPECT_EQ(marks.plan(kBeforeHooksOfBatch, false).number, 42);
  EXPECT_FALSE(marks.can_roll_back());
}

TEST(Marks, LearnWhatChangesAfterEachKindButNotWhatTheOptimizerMoves) {
  Marks marks(0);
  mark(marks, kBeforeStep);
  EXPECT_TRUE(marks.commit());
  marks.learn({1});
  EXPECT_FALSE(marks.commit());
  EXPECT_FALSE(marks.learns_at(kBeforeHooksOfBatch));
  EXPECT_EQ(mark(marks, kBeforeHooksOfBatch).debt, Debt::kHooksOfBatch);
  EXPECT_TRUE(marks.learns_at(kBeforeStep));
  EXPECT_FALSE(marks.learns_at(kBeforeValidation));
  marks.learn({2, 3});
  EXPECT_THAT(marks.restless(Debt::kNothing), testing::ElementsAre(1));
  EXPECT_THAT(marks.restless(Debt::kHooksOfBatch), testing::ElementsAre(2, 3));
}

TEST(Marks, ReadValuesEverMoreRarelyAndForBothKinds) {
  Marks marks(1000);
  std::vector<int> read;
  for (int count = 1; count <= 100; ++count) {
    if (mark(marks, kBeforeStep).reads_values && count > 7) read.push_back(count);
  }
  EXPECT_THAT(read, testing::ElementsAre(8, 9, 16, 17, 32, 33, 64, 65));
}

}  // namespace
}  // namespace cgx::strategy
