// The timing of the two all-reduces, on simulated links.

#include "ops/group/measurement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace cgx::group {
namespace {

constexpr double kStall = 0.22;  // TCP's shortest wait for a lost packet

struct SimulatedLink {
  double bits_a_second = 0;
  double round_trip = 0;
  std::function<bool(std::int64_t bytes, int run)> stalls = [](std::int64_t, int) { return false; };
  double spent = 0;

  double exact(double bytes) const { return round_trip + 8 * bytes / bits_a_second; }
  double compressed(double bytes) const { return 2 * round_trip + 8 * bytes / 7.7 / bits_a_second; }

  Measurement time(std::int64_t most_bytes, double seconds) {
    return measure(most_bytes, seconds, [&](std::int64_t bytes, bool with_exact) {
      Runs runs;
      for (int run = 0; run < Runs::kCount; ++run) {
        const auto size = static_cast<double>(bytes);
        if (with_exact) spent += runs.exact[run] = exact(size) + (stalls(bytes, run) ? kStall : 0);
        spent += runs.compressed[run] = compressed(size) + (stalls(bytes, run) ? kStall : 0);
      }
      return runs;
    });
  }

  // Of the estimated saving for a model of this size, as a share of the exact all-reduce's time.
  double error_for(std::int64_t model_bytes) {
    const Measurement measured = time(model_bytes, 0);
    const auto bytes = static_cast<double>(model_bytes);
    const double buckets = std::max(1.0, bytes / static_cast<double>(measured.bytes));
    const double saved = buckets * (measured.exact_seconds - measured.compressed_seconds);
    return std::abs(saved - buckets_exact(bytes) + buckets_compressed(bytes)) / buckets_exact(bytes);
  }

 private:
  static double buckets_of(double bytes) { return std::max(1.0, bytes / kBucketBytes); }
  double buckets_exact(double bytes) const { return buckets_of(bytes) * exact(bytes / buckets_of(bytes)); }
  double buckets_compressed(double bytes) const {
    return buckets_of(bytes) * compressed(bytes / buckets_of(bytes));
  }
};

TEST(Measurement, TakesNeitherLatencyNorStallsForTheRate) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> uniform;
  for (int trial = 0; trial < 5000; ++trial) {
    const int calm_run = static_cast<int>(random() % Runs::kCount);
    SimulatedLink link{.bits_a_second = 1e7 * std::pow(1e3, uniform(random)),
                       .round_trip = 1e-4 * std::pow(2e3, uniform(random)),
                       .stalls = [&](std::int64_t, int run) { return run != calm_run && random() % 2 == 0; }};
    const auto bytes = static_cast<std::int64_t>(5e4 * std::pow(1e4, uniform(random)));
    ASSERT_LT(link.error_for(bytes), 0.2)
        << link.bits_a_second << " bit/s, " << link.round_trip << " s, " << bytes;
  }
}

TEST(Measurement, GoesOnPastASizeAtWhichEveryRunStalled) {
  SimulatedLink link{.bits_a_second = 40e6, .round_trip = 0.01};
  link.stalls = [](std::int64_t bytes, int) { return bytes > 1e6 && bytes < 2e6; };
  EXPECT_LT(link.error_for(4'200'000), 0.01);
}

TEST(Measurement, UsesItsTimeAndSparesASlowLinkTheLargeExactBuckets) {
  EXPECT_EQ((SimulatedLink{.bits_a_second = 1e9, .round_trip = 1e-4}.time(1 << 30, 2).bytes), kBucketBytes);
  SimulatedLink slow{.bits_a_second = 40e6, .round_trip = 0.05};
  slow.time(1 << 30, 2);
  EXPECT_LT(slow.spent, Runs::kCount * slow.exact(kBucketBytes));
}

TEST(Measurement, TimesNoMoreThanTheModelSends) {
  EXPECT_EQ((SimulatedLink{.bits_a_second = 1e9, .round_trip = 0.1}.time(300'000, 2).bytes), 300'000);
}

}  // namespace
}  // namespace cgx::group
