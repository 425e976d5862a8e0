// Quorums that talk through their doors, on the loopback.

#include "strategy/quorum/quorum.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>

namespace cgx::strategy {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Duration kDeadline = 20s;

class Ranks : public testing::Test {
 protected:
  void SetUp() override {
    const std::vector<std::int64_t> processes = {start(0).process(), start(1).process(), start(2).process()};
    for (auto& each : ranks) each->begin({3, "127.0.0.1"}, processes, to_blob(7));
    for (auto& each : ranks) each->settle({"a", "b", "c"});
  }

  Quorum::Options options_of(int rank) const {
    return {"job", rank, 3, 2, "127.0.0.1", main_.own_end().port, kDeadline};
  }
  Quorum& start(int rank) { return ranks.at(rank).emplace(options_of(rank)); }
  Quorum& at(int rank) { return ranks.at(rank).value(); }  // NOLINT(bugprone-unchecked-optional-access)

  std::array<std::optional<Quorum>, 3> ranks;

 private:
  const Socket main_ = Socket::listen({"127.0.0.1", 0});
};

TEST_F(Ranks, TakeBackAnyRankThatHasSetUp) {
  for (const int lost : {0, 2}) {
    const int first = lost == 0 ? 1 : 0;
    const int other = 3 - lost - first;
    ranks.at(lost).reset();
    ASSERT_TRUE(at(first).regroup({lost}, false) && at(other).regroup({lost}, false));
    EXPECT_EQ(at(first).settle({"x", "y"}), lost == 0 ? "lost rank 0 (a)" : "lost rank 2 (c)");

    std::atomic<bool> has_knocked = false;
    at(first).watch_door([&] { has_knocked = true; });
    ASSERT_TRUE(start(lost).is_late(kDeadline));
    EXPECT_EQ(at(lost).greeting(), to_blob(7));
    EXPECT_FALSE(has_knocked);
    auto admission = std::async(std::launch::async, [&] { return at(lost).ask_for_seat(kDeadline); });
    ASSERT_TRUE(poll_until(Deadline(kDeadline), [&] { return has_knocked.load(); }));
    ASSERT_TRUE(at(first).regroup({}, true) && at(other).regroup({}, true));
    EXPECT_EQ(admission.get(), Quorum::Admission::kSeated);
    EXPECT_THAT(at(lost).members(), ElementsAre(0, 1, 2));
    for (auto& each : ranks) each->settle({"a", "b", "c"});
  }
}

TEST_F(Ranks, SeeThatOneIsLostWhileTheyMakeTheirGroup) {
  ASSERT_TRUE(at(0).regroup({}, false) && at(1).regroup({}, false));
  EXPECT_EQ(at(1).find_store(), std::nullopt);
  at(0).serve_store(1234);
  EXPECT_TRUE(poll_until(Deadline(kDeadline), [&] {
    return at(1).find_store() == Endpoint{"127.0.0.1", 1234};
  }));
  EXPECT_EQ(at(1).find_obstacle(), std::nullopt);
  ranks[2].reset();
  EXPECT_EQ(at(1).find_obstacle(), "rank 2 has been lost");
  ASSERT_TRUE(at(1).regroup({}, false));
  EXPECT_EQ(at(0).find_obstacle(), "another rank has been lost");
}

TEST_F(Ranks, TellOneThatWaitsThatTheFitIsOver) {
  ranks[2].reset();
  ASSERT_TRUE(at(0).regroup({2}, false));
  ASSERT_TRUE(start(2).is_late(kDeadline));
  at(0).finish();
  EXPECT_TRUE(
      poll_until(Deadline(kDeadline), [&] { return at(2).ask_for_seat(1ms) == Quorum::Admission::kOver; }));
}

TEST_F(Ranks, ThatWaitForAFitWhichHasFailedDoNotHoldUpItsNextStart) {
  ranks[2].reset();
  ASSERT_TRUE(at(0).regroup({2}, false));
  ASSERT_TRUE(start(2).is_late(kDeadline));
  ranks[0].reset();
  at(1).leave();
  EXPECT_FALSE(start(0).is_late(1s));
}

TEST_F(Ranks, RefuseASecondProcessOfOneRank) {
  EXPECT_THAT(
      [&] { Quorum twin(options_of(1)); },
      ThrowsMessage<std::runtime_error>(HasSubstr("If an earlier process of that rank is still there")));
}

TEST_F(Ranks, OutliveWhateverArrivesAtADoor) {
  std::vector<Knock> knocks = {{{"127.0.0.1", port_of_door(options_of(1).main_port, 1, 3)}, 100ms}};
  for (const std::string bytes : {"GET / HTTP/1.1\r\n\r\n", "5 4 9", "99999999999 ", "4 4 0 "})
    knock(knocks, bytes);
  EXPECT_EQ(knocks[0].answer, "");
  ASSERT_TRUE(at(0).regroup({}, false));
  EXPECT_THAT(at(0).members(), ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace cgx::strategy
