// The ranks' places, the reduction of a metric, and the table of arguments.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "strategy/options.h"
#include "strategy/step/metrics.h"
#include "strategy/step/places.h"

namespace cgx::strategy {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

std::vector<std::string> send(Places& places, std::vector<PlacePart> parts, bool is_rare = false) {
  places.offer(std::move(parts));
  const std::vector<PlacePart> changes = places.take_changes(is_rare);
  places.count({{.place = changes}, {}});
  std::vector<std::string> names;
  names.reserve(changes.size());
  for (const PlacePart& part : changes) names.push_back(part.name);
  return names;
}

TEST(Places, SendOnlyWhatHasChanged) {
  Places places(2);
  EXPECT_THAT(send(places, {{"a", to_blob(1)}, {"b", to_blob(1)}}), ElementsAre("a", "b"));
  EXPECT_THAT(send(places, {{"a", to_blob(1)}, {"b", to_blob(2)}}), ElementsAre("b"));
  EXPECT_THAT(send(places, {{"a", to_blob(1)}, {"b", to_blob(2)}}), IsEmpty());
  EXPECT_THAT(places.take_changes(true), IsEmpty());
}

TEST(Places, StayAsTheyWereKept) {
  Places places(2);
  send(places, {{"a", to_blob(1)}});
  places.keep();
  send(places, {{"a", to_blob(2)}});
  EXPECT_EQ(from_blob<int>(*places.kept()[0]->at("a")), 1);
  EXPECT_EQ(places.kept()[1], nullptr);
}

TEST(Places, ArriveWholeWhereverTheyHaveChanged) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  Places places(2);
  for (int step = 0; step < 2000; ++step) {
    Blob contents(random() % 6);
    for (std::byte& each : contents) each = static_cast<std::byte>(random() % 2);
    send(places, {{"a", contents}, {"step", to_blob(step)}});
    places.keep();
    const Places::Place& place = *places.kept()[0];
    ASSERT_EQ(place.contains("a") ? *place.at("a") : Blob(), contents);
  }
}

TEST(Places, OfAThousandRanksHaveTheirGeneratorsInEveryStep) {
  Places places(1000);
  for (int step = 1; step <= 12; ++step)
    EXPECT_THAT(send(places, {{"torch", Blob(5056, static_cast<std::byte>(step))}}), ElementsAre("torch"));
}

TEST(Places, SendALargeChangeSeldom) {
  for (const bool is_rare : {false, true}) {
    Places places(2);
    std::size_t sent = 0;
    for (int step = 1; step <= 12; ++step) {
      const Blob state(250 << 10, static_cast<std::byte>(step));
      const std::vector<std::string> names =
          send(places, {{"count", to_blob(step)}, {"state", state}}, is_rare);
      ASSERT_THAT(names, testing::Contains("count"));
      sent += names.size() - 1;
    }
    EXPECT_EQ(sent, is_rare ? 12 : 3);
  }
}

TEST(Metrics, AreReducedOverTheRanksThatHaveAReading) {
  const Team::Replies replies = {to_blob(Reading{NAN, 0}), to_blob(Reading{-2, 1}), std::nullopt,
                                 to_blob(Reading{-6, 3})};
  for (const auto& [op, value] : {std::pair("mean", -5), {"sum", -8}, {"min", -6}, {"max", -2}}) {
    EXPECT_EQ(reduce_metric(replies, op), value) << op;
    EXPECT_EQ(reduce_metric({replies[0], std::nullopt}, op), std::nullopt) << op;
    const Blob nan = to_blob(Reading{NAN, 1});
    EXPECT_TRUE(std::isnan(reduce_metric({nan, replies[1]}, op).value_or(0))) << op;
    EXPECT_TRUE(std::isnan(reduce_metric({replies[1], nan}, op).value_or(0))) << op;
  }
}

Argument integer(const std::string& name, std::int64_t value) {
  return {name, "int", std::to_string(value), static_cast<double>(value)};
}

const Argument kBalance{"balance", "bool", "True", 1};
const Argument kRescueDir{"rescue_dir", "str", "'/rescues'"};

TEST(Options, TakeWhatIsInRangeAndWhatIsOff) {
  EXPECT_NO_THROW(check_options({integer("global_batch_size", 1),
                                 kBalance,
                                 integer("outer_momentum", 0),
                                 integer("layers['head.*']", 8),
                                 kRescueDir,
                                 {"bits", "None", "None"}},
                                {"the Trainer"}));
  EXPECT_NO_THROW(
      check_options({integer("sync_every", 1), {"rescue_dir", "None", "None"}, {"balance", "bool", "False"}},
                    {"Fabric", "SyncBatchNorm"}));
}

TEST(Options, RefuseAWrongTypeByName) {
  const std::vector<std::pair<Argument, std::string>> cases = {
      {{"bits", "float", "4.0", 4}, "bits must be int or None, got 4.0"},
      {{"sync_every", "bool", "True", 1}, "sync_every must be int, got True"},
      {{"sync_every", "None", "None"}, "sync_every must be int, got None"},
      {{"save_distributed_checkpoint", "str", "'false'"}, "must be bool, got 'false'"},
      {{"layers['a']", "str", "'8'"}, "layers['a'] must be int"},
      {integer("bit", 4), "unexpected keyword argument 'bit'"}};
  for (const auto& each : cases)
    EXPECT_THAT([&] { check_options({each.first}, {}); }, ThrowsMessage<WrongType>(HasSubstr(each.second)));
}

TEST(Options, RefuseWhatIsOutOfRangeOrConflicts) {
  struct Case {
    std::vector<Argument> arguments;
    std::vector<std::string> facts;
    std::string message;
  };
  const std::vector<Case> cases = {
      {{integer("sync_every", 0)}, {}, "sync_every must be at least 1, got 0"},
      {{integer("sync_warmup", -1)}, {}, "sync_warmup must be at least 0, got -1"},
      {{integer("block_size", 1LL << 62)}, {}, "block_size must be smaller"},
      {{integer("outer_momentum", 1)}, {}, "a number from 0 to below 1, got 1"},
      {{integer("outer_lr", 0)}, {}, "a number above 0, got 0"},
      {{{"rescue_every", "float", "nan", NAN}}, {}, "seconds above 0, got nan"},
      {{{"rescue_dir", "str", "' '"}}, {}, "a directory on a mounted file system"},
      {{{"rescue_dir", "str", "'s3://bucket'"}}, {}, "a directory on a mounted file system"},
      {{kBalance}, {}, "Add global_batch_size"},
      {{kBalance, integer("sync_every", 8)}, {}, "sync_every=8 cannot be used with balance, which needs all"},
      {{integer("sync_every", 8)}, {"bits=\"auto\""}, "sync_every=8 cannot be used with bits=\"auto\""},
      {{kRescueDir}, {"Fabric"}, "rescue_dir cannot be used with Fabric"}};
  for (const Case& each : cases) {
    EXPECT_THAT([&] { check_options(each.arguments, each.facts); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(each.message)));
  }
}

}  // namespace
}  // namespace cgx::strategy
