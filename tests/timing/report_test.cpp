// What the summary claims, and what the report advises.

#include "strategy/timing/report.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace cgx::strategy {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr Bytes kPlain{.raw = 7e6, .packed = 1e6};
constexpr Bytes kShardedLora{.raw = 7e6, .packed = 2e6, .exact = 7e9, .is_sharded = true};

// A step of a second on two hosts, in which the link and the wait for rank 1 take the given parts.
Breakdown step_with(double link, double wait) {
  Breakdown breakdown({"0", true, 0, {{0, "a"}, {1, "b"}}});
  breakdown.add(std::vector<StepTimes>{{.steps = 100, .total = 100, .gradient_wait = 100 * (link + wait)},
                                       {.steps = 100, .total = 100, .gradient_wait = 100 * link}});
  return breakdown;
}

std::string advice(const Breakdown& breakdown, const Traffic& traffic) {
  const std::string report = describe_run(breakdown, traffic);
  return report.substr(report.find("trying: ") + 8);
}

TEST(Breakdown, ShardsThatWaitForTheLinkInDifferentPlacesAreNotStragglers) {
  Breakdown breakdown({"0", true, 0, {{0, "a"}, {1, "a"}, {2, "b"}, {3, "b"}}});
  const StepTimes early{.steps = 1, .total = 4, .gradient_wait = 1, .other_waits = 2, .shard = 0};
  const StepTimes late{.steps = 1, .total = 4, .gradient_wait = 3, .shard = 1};
  breakdown.add(std::vector{early, late, early, late});
  EXPECT_EQ(breakdown.mean().link, 3);
  EXPECT_EQ(breakdown.mean().wait, 0);
}

TEST(Summary, BeginsWithTheWholeSaving) {
  EXPECT_EQ(describe_saving(kPlain, {}), "each step's 7 MB of gradients travel as 1 MB, 7.0x fewer bytes");
  EXPECT_EQ(describe_saving(kPlain, {.sync_every = 32, .sync_warmup = 100}),
            "every 32 steps' 224 MB of gradients travel between hosts as 1 MB, 224x fewer bytes\n"
            "  until step 100, each step's 7 MB of gradients travel as 1 MB, 7.0x fewer bytes");
  EXPECT_EQ(
      describe_saving({.raw = 7e3, .packed = 1e3, .exact = 1e3, .is_one_host = true}, {.sync_every = 2}),
      "every 2 steps' 14 kB of gradients and 2 kB of buffers travel between the ranks of this one host as "
      "1 kB, 16.0x fewer bytes");
}

TEST(Summary, SaysWhenCompressionCannotHelp) {
  EXPECT_THAT(describe_saving(kShardedLora, {}), HasSubstr("7 GB of weights travel as 7 GB, 1.0x"));
  EXPECT_THAT(warning_about_exact_bytes(kShardedLora), StartsWith("compression cannot help, as FSDP's"));
  EXPECT_THAT(warning_about_exact_bytes({.raw = 7e6, .packed = 1e6, .exact = 2e6}),
              StartsWith("DDP's broadcast"));
  EXPECT_EQ(warning_about_exact_bytes(kPlain), "");
  EXPECT_EQ(warning_about_exact_bytes({.raw = 7e6, .packed = 2e6, .exact = 7e6, .is_sharded = true}), "");
}

TEST(Advice, ForASlowLinkTakesWhatWasGivenIntoAccount) {
  const std::vector<std::pair<Traffic, std::string>> cases = {
      {{.bits = 4}, "pass bits=\"auto\""},
      {{.bits = 2}, "pass sync_every=16, so"},
      {{.bits = 2, .chooses_bits = true}, "pass sync_every=16 and bits=2 in place of bits=\"auto\""},
      {{.bits = 2, .given = {true, true}}, "make the batch larger"},
      {{.bits = 4, .trains_apart = true, .given = {.sync_every = 32}}, "raise sync_every"},
      {{.bits = 4, .given = {.sync_every = 32, .sync_warmup = 500}}, "lower sync_warmup"},
      {{.bits = 4, .exact_seconds = 0.1, .compressed_seconds = 0.2}, "pass bits=32"},
      {{.bits = 32, .exact_seconds = 0.1, .compressed_seconds = 0.2}, "pass bits=\"auto\""},
      {{.bits = 4, .bytes = {.packed = 1, .exact = 2}}, "pass broadcast_buffers=False"},
      {{.bits = 4, .bytes = kShardedLora}, "make shard_size no larger than a host"}};
  for (const auto& [traffic, expected] : cases)
    EXPECT_THAT(advice(step_with(0.7, 0), traffic), StartsWith(expected));
}

TEST(Advice, ForASlowRankNamesNoOptionThatWasGivenOrWouldBeRefused) {
  const std::vector<std::pair<GivenOptions, testing::Matcher<std::string>>> cases = {
      {{}, HasSubstr("pass global_batch_size and balance=True")},
      {{.has_global_batch = true}, HasSubstr("pass balance=True")},
      {{.has_global_batch = true, .balance = true}, Not(HasSubstr("pass"))},
      {{.sync_every = 8}, Not(HasSubstr("pass"))}};
  for (const auto& [given, matcher] : cases) {
    const auto expected = testing::AllOf(matcher, HasSubstr("rank 1 (b)"));
    EXPECT_THAT(advice(step_with(0, 0.7), {.given = given}), expected);
    EXPECT_THAT(step_with(0, 0.7).take_warning(given), expected);
  }
}

}  // namespace
}  // namespace cgx::strategy
