// Where a fit goes on, from a checkpoint of any hook.

#include "strategy/data/progress.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace cgx::strategy {
namespace {

using enum Debt;

auto fields_of(const Resumption& each) {
  return std::tuple(each.epoch, each.is_within, each.batches, each.is_last_batch, each.debt);
}

TEST(Progress, GoesOnAtAWholeStepAndOwesWhatFollowedIt) {
  struct Case {
    const char* moment;
    SavedProgress saved;
    Resumption expected;
  };
  // The second epoch, which has five batches.
  constexpr Counts kWithin{2, 2, 1, 1};
  const std::vector<Case> cases = {
      {"before the first batch", {kWithin, {}}, {1, true, 0}},
      {"amid a batch", {kWithin, {3, 3, 2, 2}}, {1, true, 2}},
      {"amid the last batch", {kWithin, {5, 5, 4, 4}, true}, {1, true, 4}},
      {"in a batch's last hooks", {kWithin, {3, 3, 3, 2}}, {1, true, 3, false, kEndOfBatch}},
      {"after a batch", {kWithin, {3, 3, 3, 3}}, {1, true, 3}},
      {"amid accumulated batches", {kWithin, {3, 3, 3, 2}, false, 2}, {1, true, 2}},
      {"after a short last step", {kWithin, {5, 5, 5, 4}, true, 2}, {1, true, 5, true, kEndOfBatch}},
      {"in the epoch's last hooks",
       {{2, 2, 2, 1}, {5, 5, 5, 5}, true},
       {2, false, 5, true, kSchedulersOfEpoch}},
      {"after the epoch", {{2, 2, 2, 2}, {5, 5, 5, 5}, true}, {2, false, 5, true}},
      {"in the next epoch's first hooks", {{3, 2, 2, 2}, {}}, {2, false, 0}},
      {"after max_steps", {{2, 2, 2, 2}, {3, 3, 3, 3}}, {1, true, 3}}};
  for (const auto& [moment, saved, expected] : cases)
    EXPECT_EQ(fields_of(find_resumption(saved)), fields_of(expected)) << moment;
}

TEST(Progress, FindsTheSamePartOfAnEpochOfAnotherLength) {
  EXPECT_EQ(batch_to_resume_at(6, 12, 12, 3), 6);
  EXPECT_EQ(batch_to_resume_at(6, 12, 8, 1), 4);
  EXPECT_EQ(batch_to_resume_at(6, 12, 8, 3), 3);
  EXPECT_EQ(batch_to_resume_at(12, 12, 8, 3), 8);
  EXPECT_EQ(batch_to_resume_at(0, 12, 8, 3), 0);
}

TEST(Progress, WaitsForTheSchedulersOfTheEpochInItsLastBatch) {
  constexpr Counts kThird{3, 3, 3, 2};
  for (const bool are_of_epoch : {false, true}) {
    EXPECT_EQ(ends_moves_of_batch(kThird, false, 5, are_of_epoch), !are_of_epoch);
    EXPECT_EQ(ends_moves_of_batch(kThird, false, 3, are_of_epoch), are_of_epoch);
    EXPECT_EQ(ends_moves_of_batch(kThird, true, INFINITY, are_of_epoch), are_of_epoch);
    EXPECT_FALSE(ends_moves_of_batch({3, 3, 3, 3}, true, 3, are_of_epoch));
  }
}

TEST(Progress, HasACheckpointSentOnlyIfSomeCanReadItAndAllMeanIt) {
  for (const bool is_fit : {false, true}) {
    EXPECT_EQ(sender_of_checkpoint({0, 1, 2}, {0, 1, 2}, 3, is_fit), std::nullopt);
    EXPECT_EQ(sender_of_checkpoint({0, 1, 2}, {}, 3, is_fit), std::nullopt);
    EXPECT_EQ(sender_of_checkpoint({0, 1, 2}, {1, 2}, 3, is_fit), 1);
    EXPECT_EQ(sender_of_checkpoint({2}, {2}, 3, is_fit).has_value(), is_fit);
  }
}

TEST(Progress, MakesUpForWhatAnEarlyEndLeavesOut) {
  const auto end = [](std::int64_t batches, double length, bool was_last_batch) {
    const EarlyEnd found = end_epoch_early(batches, length, was_last_batch);
    return std::pair(found.steps_schedulers, found.owes_validation);
  };
  EXPECT_EQ(end(5, 5, false), std::pair(false, false));
  EXPECT_EQ(end(0, 5, false), std::pair(false, false));
  EXPECT_EQ(end(3, 5, false), std::pair(true, true));
  EXPECT_EQ(end(3, 5, true), std::pair(false, true));
  EXPECT_EQ(end(3, INFINITY, false), std::pair(true, true));
  EXPECT_EQ(end(3, INFINITY, true), std::pair(false, false));
}

}  // namespace
}  // namespace cgx::strategy
