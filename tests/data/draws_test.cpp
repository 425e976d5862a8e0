// Which batch a program's own loop is training on.

#include "strategy/data/draws.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

namespace cgx::strategy {
namespace {

using testing::ElementsAre;

constexpr std::int64_t kLoader = 7;
constexpr std::int64_t kSame = -1;     // another pass over the batch before
constexpr std::int64_t kForeign = -2;  // a batch from no loader

// Each batch has one tensor, and a number that no other has.
class DrawsTest : public testing::Test {
 protected:
  DrawsTest() { draws_.begin_iteration(0, kLoader, true); }

  void draw(std::int64_t number, std::int64_t iteration = 0) {
    is_held_.at(number) = true;
    draws_.add({iteration, number}, {[held = &is_held_.at(number)] { return *held ? held : nullptr; }});
  }

  std::int64_t forward(std::optional<int> given, bool only_if_seen = false) {
    const auto beginning =
        draws_.begin_batch({given ? &is_held_.at(*given) : &is_held_.back()}, only_if_seen);
    if (!beginning) return kSame;
    return beginning->batch ? beginning->batch->number : kForeign;
  }

  Draws draws_{true};
  std::array<bool, 10> is_held_{};
};

TEST_F(DrawsTest, KnowsABatchByItsTensorsAndForgetsThoseThatWereSkipped) {
  for (int number = 0; number < 4; ++number) draw(number);
  EXPECT_EQ(forward(0), 0);
  EXPECT_EQ(forward(0, true), kSame);
  EXPECT_EQ(forward(2, true), 2);
  EXPECT_EQ(forward(1, true), kSame);
  EXPECT_EQ(forward(3), 3);
  EXPECT_EQ(forward(3), kSame);
}

TEST_F(DrawsTest, OtherwiseTakesTheOldestThatIsHeldOrElseTheLatest) {
  for (int number = 0; number < 5; ++number) draw(number);
  is_held_[0] = false;
  EXPECT_EQ(forward(std::nullopt), 1);
  is_held_ = {};
  EXPECT_EQ(forward(std::nullopt), 4);
}

TEST_F(DrawsTest, KeepsWhatWasDrawnAheadOnlyOfALoaderThatHasRunOut) {
  draw(0);
  EXPECT_FALSE(draws_.end_iteration(0, true));
  draws_.begin_iteration(1, kLoader, true);
  draw(1, 1);
  EXPECT_THAT(draws_.iterations(), ElementsAre(0, 1));
  EXPECT_EQ(forward(0), 0);
  EXPECT_TRUE(draws_.has_iteration_ended());
  draws_.end_iteration(1, false);
  EXPECT_EQ(forward(1), kForeign);
  draws_.begin_iteration(2, kLoader, true);
  EXPECT_THAT(draws_.iterations(), ElementsAre(2));
}

TEST_F(DrawsTest, NamesTheIterationsOfTrainingThatHaveLedToABatch) {
  draws_.begin_iteration(1, 8, false);
  draws_.begin_iteration(2, 9, true);
  for (int number = 0; number < 3; ++number) draw(number, number);
  EXPECT_THAT(draws_.begin_batch({&is_held_[2]}, false).value().iterations, ElementsAre(0, 2));
  EXPECT_EQ(draws_.before_backward(), 2);
  EXPECT_TRUE(draws_.end_iteration(2, true));
}

TEST_F(DrawsTest, JudgesALoaderByWhatHasBeenTrainedOn) {
  EXPECT_FALSE(draws_.is_for_training(kLoader, false, true, true));
  EXPECT_FALSE(draws_.is_for_training(kLoader, true, false, false));
  EXPECT_TRUE(draws_.is_for_training(8, true, false, true));
  draw(0);
  forward(0);
  draws_.before_backward();
  EXPECT_TRUE(draws_.is_for_training(kLoader, true, false, false));
  EXPECT_FALSE(draws_.is_for_training(8, true, false, true));
}

TEST_F(DrawsTest, RefusesToTrainOnAnEvaluationUnderAGlobalBatch) {
  draws_.begin_iteration(1, 8, false);
  draw(0, 1);
  EXPECT_EQ(forward(std::nullopt), kForeign);
  EXPECT_EQ(forward(0), 0);
  EXPECT_THAT([&] { draws_.before_backward(); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("Call model.train()")));
}

}  // namespace
}  // namespace cgx::strategy
