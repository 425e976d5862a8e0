// Who owns a rescue_dir, and who writes there, on a real disk.

#include "strategy/rescue/writers.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <thread>

#include "strategy/rescue/files.h"
#include "tests/step/fake_team.h"

namespace cgx::strategy {
namespace {

using std::filesystem::path;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

constexpr std::chrono::milliseconds kBriefly(20);

class RescueDirTest : public testing::Test {
 protected:
  void TearDown() override { clear_away(root_); }

  // Returns what each rank has thrown. None leaves before all have got as far, as that would break the job.
  std::vector<std::string> on_ranks(int ranks, const FakeJob::Program& program) {
    std::vector<std::string> refusals(ranks);
    const std::vector<std::string> errors =
        jobs_.emplace_back(std::vector<int>(ranks), jobs_.size()).run([&](const auto& team) {
          try {
            program(team);
          } catch (const std::invalid_argument& error) {
            refusals[team->rank()] = error.what();
          }
        });
    EXPECT_THAT(errors, Each(""));
    return refusals;
  }

  // Makes one for each rank, and has it claim its directory.
  template <typename Kind, typename... Arguments>
  std::vector<std::unique_ptr<Writers>> claimed(int ranks, const std::vector<int>& lost,
                                                const Arguments&... arguments) {
    std::vector<std::unique_ptr<Writers>> all(ranks);
    const auto program = [&](const auto& team) {
      team->lost = lost;
      all[team->rank()] = std::make_unique<Kind>(team, root_ / "rescue.ckpt", arguments...);
      all[team->rank()]->claim("");
    };
    EXPECT_THAT(on_ranks(ranks, program), Each(""));
    return all;
  }

  const path root_ = path(testing::TempDir()) / ("cgx-" + random_token());
  std::deque<FakeJob> jobs_;  // their members refer to them
};

TEST_F(RescueDirTest, RanksFindOutWhoSharesTheirsAndLeaveNothingBehind) {
  const std::vector<std::string> disks = {"a", "b", "a", "b", "c"};
  std::vector<std::vector<int>> lower(disks.size());
  std::set<std::string> jobs;
  const auto program = [&](const auto& team) {
    Claim claim(team, root_ / disks[team->rank()], "", kBriefly);
    lower[team->rank()] = claim.lower_ranks();
    jobs.insert(claim.job());
    claim.release();
  };
  EXPECT_THAT(on_ranks(5, program), Each(""));
  EXPECT_EQ(lower, (std::vector<std::vector<int>>{{}, {}, {0}, {1}, {}}));
  EXPECT_EQ(jobs.size(), 1);
  for (const std::string& disk : disks) EXPECT_THAT(names_in(root_ / disk), IsEmpty());
}

TEST_F(RescueDirTest, BelongsToAJobForAsLongAsThatLives) {
  std::optional<Claim> first;
  on_ranks(1, [&](const auto& team) { first.emplace(team, root_, "", kBriefly); });
  const std::string job = first.value().job();
  const auto claim = [&](const std::string& of_last, std::chrono::milliseconds time) {
    return on_ranks(2, [&](const auto& team) { Claim(team, root_, team->rank() == 1 ? of_last : "", time); });
  };
  EXPECT_THAT(claim("", std::chrono::seconds(5)), Each(HasSubstr("another job is using it")));
  EXPECT_THAT(names_in(root_), ElementsAre(".owner"));
  EXPECT_THAT(claim(job, kBriefly), Each("")) << "in a later generation";
  first.reset();  // as by a kill, which leaves `.owner`
  std::this_thread::sleep_for(5 * kBriefly);
  EXPECT_THAT(claim("", kBriefly), Each(""));
}

TEST_F(RescueDirTest, IsRefusedOnAllRanksIfOneCannotWrite) {
  create_directories(root_);
  write_text(root_ / "file", "");
  const auto program = [&](const auto& team) { Claim(team, root_ / (team->rank() == 1 ? "file" : "a"), ""); };
  EXPECT_THAT(on_ranks(2, program), Each(HasSubstr("cannot be used: rank 1 cannot write there")));
  EXPECT_THAT(names_in(root_ / "a"), IsEmpty());
}

TEST_F(RescueDirTest, GetsItsFileFromTheLowestRankThatLives) {
  create_directories(root_);
  for (const char* name : {".partial2-ab.tmp", ".partial-of-another.tmp"}) write_text(root_ / name, "");
  const auto ranks = claimed<FileWriters>(3, {0}, root_ / ".partial*-ab.tmp");
  EXPECT_TRUE(ranks[0]->may_write(false));
  EXPECT_FALSE(ranks[0]->may_write(true) || ranks[1]->may_write(false));
  ranks[0]->note_written(2, 4, false);

  EXPECT_TRUE(ranks[1]->await_turn(9, 20));
  write_text(ranks[1]->file_for(9, 20), "");
  ranks[1]->note_written(9, 20, true);
  EXPECT_FALSE(ranks[2]->await_turn(9, 20));
  write_text(root_ / ".label", "12 torn");
  EXPECT_TRUE(ranks[2]->is_wanted(9, 20, true));

  ranks[0]->remove();
  EXPECT_THAT(names_in(root_), ElementsAre(".partial-of-another.tmp"));
}

TEST_F(RescueDirTest, GetsEachShardFromTheLowestRankThatHasIt) {
  const std::vector<std::vector<int>> twins = {{0, 2}, {1, 3}};
  const auto ranks = claimed<ShardWriters>(4, {1}, twins, 1);
  create_directories(root_ / "rescue.ckpt");
  const auto write = [&](int rank, std::int64_t step) {
    write_text(ranks[rank]->file_for(step, step), "");
    ranks[rank]->note_written(step, step, false);
    return path(ranks[rank]->file_for(step, step)).filename().string();
  };
  for (int rank = 0; rank < 4; ++rank) EXPECT_EQ(ranks[rank]->may_write(true), rank < 2);
  const std::array early = {write(0, 2), write(1, 2)};
  EXPECT_THAT(early[1], testing::MatchesRegex("2-1-2-[0-9a-f]+-2x1\\.1"));

  const std::string first = write(0, 9);
  EXPECT_THAT(names_in(root_ / "rescue.ckpt"), UnorderedElementsAre(early[0], early[1], first));
  EXPECT_FALSE(ranks[2]->await_turn(9, 9));
  EXPECT_TRUE(ranks[3]->await_turn(9, 9));
  const std::string second = write(3, 9);
  EXPECT_THAT(names_in(root_ / "rescue.ckpt"), UnorderedElementsAre(first, second));
}

TEST_F(RescueDirTest, MustShowAWholeReplicaAndHoldNothingButShards) {
  const auto claim = [&](const std::vector<std::string>& disks) {
    return on_ranks(2, [&](const auto& team) {
      ShardWriters(team, root_ / disks[team->rank()] / "rescue.ckpt", {{0}, {1}}, 1).claim("");
    });
  };
  EXPECT_THAT(claim({"a", "b"}), Each(HasSubstr("do not all see it")));
  create_directories(root_ / "c" / "rescue.ckpt" / "notes");
  EXPECT_THAT(claim({"c", "c"}), Each(HasSubstr("is not a sharded fit's rescue")));
}

}  // namespace
}  // namespace cgx::strategy
