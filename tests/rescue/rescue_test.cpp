// Whether a run may go on from a rescue, and whose rescue stays.

#include "strategy/rescue/rescue.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

namespace cgx::strategy {
namespace {

using testing::HasSubstr;

std::string refusal(const RunTraits& saved, const RunTraits& own, std::int64_t version = kRescueVersion) {
  try {
    check_rescue("rescue.ckpt", version, saved, own);
    return "";
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
}

std::vector<std::string> whole_among(const std::vector<std::string>& files) {
  std::vector<std::string> names;
  for (const ShardedRescue& each : sharded_rescues(files)) {
    if (each.is_whole()) names.push_back(each.name);
  }
  return names;
}

TEST(ShardedRescue, IsWholeOnlyWithAllShardsOfOneMomentOfOneJob) {
  for (const char* other :
       {"9-1-17-a-2x1.1", "8-2-17-a-2x1.1", "8-1-18-a-2x1.1", "8-1-17-b-2x1.1", "8-1-17-a-1x2.1",
        "8-1-17-a-2x1.0", "8-1-17-a-2x1.2", "8-1-17-a-2x1.old", "meta.pt"}) {
    EXPECT_THAT(whole_among({"8-1-17-a-2x1.0", other}), testing::IsEmpty()) << other;
  }
  EXPECT_THAT(whole_among({"9-1-19-a-1x1.0", "10-2-3-b-2x1.1", "9-2-1-b-1x1.0", "10-2-3-b-2x1.0"}),
              testing::ElementsAre("10-2-3-b-2x1", "9-2-1-b-1x1", "9-1-19-a-1x1"));
}

TEST(ShardedRescue, StaysUntilALaterOneIsWhole) {
  std::vector<std::string> files = {"8-1-17-a-2x1.0", "8-1-17-a-2x1.1", "9-2-3-b-2x1.0", "10-2-5-b-2x1.1",
                                    "notes"};
  EXPECT_THAT(outdated_files(files, "b"), testing::IsEmpty());
  files.emplace_back("9-2-3-b-2x1.1");
  EXPECT_THAT(outdated_files(files, "b"), testing::ElementsAre("8-1-17-a-2x1.0", "8-1-17-a-2x1.1"));
  files.emplace_back("10-2-5-b-2x1.0");
  EXPECT_THAT(outdated_files(files, "b"), testing::SizeIs(4));
}

TEST(Rescue, OfAnotherRunIsRefusedWithWhatDiffers) {
  const RunTraits saved{{{"fold", "1"}, {"precision", "32-true"}}, 2};
  EXPECT_EQ(refusal(saved, saved), "");
  EXPECT_THAT(refusal(saved, {{{"fold", "2"}, {"precision", "32-true"}}, 2}),
              HasSubstr("another model or run: fold is 1 there and 2 here. "));
  EXPECT_THAT(refusal(saved, {{{"fold", "1"}, {"seed", "3"}}, 2}),
              HasSubstr("precision is 32-true there and absent here; seed is absent there and 3 here"));
}

TEST(Rescue, AllowsForNumbersThatFollowTheRanks) {
  const RunTraits saved{{{"rate", "0.4"}}, 8};
  for (const char* rate : {"0.4", "0.1", "0.2", "1.6"})
    EXPECT_EQ(refusal(saved, {{{"rate", rate}}, 2}), "") << rate;
  for (const char* rate : {"0.3", "0", "0.1x", ""})
    EXPECT_NE(refusal(saved, {{{"rate", rate}}, 2}), "") << rate;
}

TEST(Rescue, IsReadUpToThisVersion) {
  const RunTraits saved{{{"fold", "1"}}};
  EXPECT_EQ(refusal(saved, {{{"fold", "1"}, {"seed", "3"}}}, 1), "");
  EXPECT_THAT(refusal(saved, {{{"fold", "2"}}}, 1), HasSubstr("fold is 1 there"));
  EXPECT_THAT(refusal(saved, saved, 0), HasSubstr("is not a rescue"));
  EXPECT_THAT(refusal(saved, saved, kRescueVersion + 1), HasSubstr("Upgrade"));
}

TEST(Rescue, OfTheLowestRankStaysInWhateverOrderTheyWrite) {
  // Rank 0's periodic rescue is old, and the survivors of a fault are up to a step apart.
  const std::vector<RescueLabel> last = {{1, 9, 20, true}, {2, 10, 21, true}, {3, 9, 20, true}};
  std::vector order = {0, 1, 2};
  do {
    RescueLabel held{0, 2, 4, false};
    for (const int writer : order) held = should_replace(held, last[writer]) ? last[writer] : held;
    EXPECT_EQ(held.rank, 1) << testing::PrintToString(order);
  } while (std::ranges::next_permutation(order).found);
}

TEST(Rescue, IsTheFurthestThatAnyRankCanRead) {
  EXPECT_EQ(furthest_rescue({{}, {}}, {"", ""}).source, std::nullopt);
  EXPECT_EQ(furthest_rescue({{8, 1, 3}, {8, 1, 3}}, {"", ""}).source, std::nullopt);
  EXPECT_EQ(furthest_rescue({{7, 3, 9}, {8, 1, 9}, {8, 2, 1}, {8, 2, 1}}, {"", "", "", ""}).source, 2);
  const auto [source, warning] = furthest_rescue({{}, {8}}, {"it is torn", ""});
  EXPECT_EQ(source, 1);
  EXPECT_THAT(warning, HasSubstr("it is torn, so another rank's"));
  EXPECT_THAT(
      [] {
        furthest_rescue({{}, {}}, {"", "it is torn"});
      },
      testing::ThrowsMessage<std::invalid_argument>(HasSubstr("it is torn. Delete it")));
}

TEST(Rescue, ReplacesOnlyAnOlderOne) {
  const RescueLabel held{1, 10, 20, false};
  EXPECT_TRUE(should_replace(std::nullopt, held));
  EXPECT_TRUE(should_replace(held, {1, 10, 21, true}));
  EXPECT_FALSE(should_replace(held, {1, 10, 20, true}));
  EXPECT_FALSE(should_replace(held, {0, 8, 18, true}));
}

TEST(Rescue, IsLeftForAWhileToTheLowerRanksThatLive) {
  EXPECT_EQ(seconds_to_leave({}, {}), 0);
  EXPECT_EQ(seconds_to_leave({0, 1, 2}, {1, 5}), 4);
  EXPECT_EQ(seconds_to_leave({0, 1, 2, 3, 4, 5, 6}, {}), 10);
}

TEST(Rescue, WarnsOfALauncherThatKillsTheSurvivors) {
  EXPECT_EQ(warning_about_launcher("slurm", std::nullopt), "");
  EXPECT_THAT(warning_about_launcher("hydra", std::nullopt), testing::EndsWith("Set rescue_every"));
  EXPECT_THAT(warning_about_launcher("openmpi", 600), testing::ContainsRegex("every 600 s.*sigkill_timeout"));
}

}  // namespace
}  // namespace cgx::strategy
