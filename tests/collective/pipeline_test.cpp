// The all-reduce with ranks as threads, and segments so small that every tensor fills the pipeline.

#include "ops/collective/pipeline.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "ops/collective/host_device.h"
#include "tests/transport/threads.h"

namespace cgx::collective {
namespace {

using transport::Threads;
using Values = std::vector<float>;
using Hosts = std::vector<std::vector<int>>;

constexpr SegmentLimits kTinySegments = {8192, 2048};
constexpr SegmentLimits kHugeSegments = {1 << 20, 1 << 20};
constexpr codec::Settings kFourBits = {codec::Codec::kHadamard, 4, 256};

const std::vector<Parameter> kModel = {{40'000, kFourBits, 1}, {7, {}, 2},
                                       {0, kFourBits, 3},      {9'001, {codec::Codec::kMinMax, 8, 100}, 4},
                                       {3'000, {}, 5},         {300, kFourBits, 6}};

std::int64_t numel_of(std::span<const Parameter> parameters) {
  std::int64_t numel = 0;
  for (const Parameter& parameter : parameters) numel += parameter.numel;
  return numel;
}

Values gradient_of(int rank, std::int64_t numel) {
  std::mt19937 random(rank);
  std::normal_distribution<float> normal;
  Values values(numel);
  for (float& value : values) value = normal(random);
  return values;
}

struct Job {
  Hosts hosts;
  SegmentLimits limits = kTinySegments;
  std::vector<Parameter> parameters = kModel;
  std::size_t parameters_per_bucket = 100;
  bool compress_within_host = false;
  int threads = 1;

  int size() const {
    return std::accumulate(hosts.begin(), hosts.end(), 0,
                           [](int sum, const auto& ranks) { return sum + static_cast<int>(ranks.size()); });
  }
};

struct Outcome {
  Values average;
  std::map<std::pair<int, int>, std::size_t> bytes;
};

std::vector<Reduction> buckets_of(const Job& job, Values& values) {
  std::vector<Reduction> buckets;
  auto* data = reinterpret_cast<std::byte*>(values.data());
  for (std::size_t i = 0; i < job.parameters.size(); ++i) {
    if (i % job.parameters_per_bucket == 0) {
      buckets.push_back(
          {.data = data, .parameters = {}, .divisor = static_cast<float>(job.size()), .seed = 7});
    }
    buckets.back().parameters.push_back(job.parameters[i]);
    data += job.parameters[i].numel * sizeof(float);
  }
  return buckets;
}

// Also checks that all ranks end with the same bits.
Outcome run(const Job& job) {
  Threads::Network network;
  std::vector<Values> results(job.size());
  transport::run_on_threads(job.size(), [&](int rank) {
    Threads transport(network, rank);
    HostDevice device(job.threads, transport::run_on_threads);
    Pipeline pipeline(Topology(job.hosts, rank), {&device, &transport, &transport},
                      {job.limits, job.compress_within_host ? codec::Form::kPacked : codec::Form::kRaw});
    results[rank] = gradient_of(rank, numel_of(job.parameters));
    const std::vector<Reduction> buckets = buckets_of(job, results[rank]);
    for (std::size_t i = 0; i < buckets.size(); ++i) {
      // Only some ranks know what comes next.
      const bool knows = i + 1 < buckets.size() && (rank + i) % 3 != 0;
      pipeline.run(buckets[i], [&] { return knows ? &buckets[i + 1] : nullptr; });
    }
  });
  for (const Values& result : results) EXPECT_TRUE(result == results[0]);
  return {results[0], network.bytes};
}

class Layouts : public testing::TestWithParam<Hosts> {};

TEST_P(Layouts, EachParameterIsAsAccurateAsItsBitsAllow) {
  for (const bool compress_within_host : {false, true}) {
    const Job job{.hosts = GetParam(), .compress_within_host = compress_within_host};
    const Values average = run(job).average;
    std::vector<double> exact(average.size());
    for (int rank = 0; rank < job.size(); ++rank) {
      const Values gradient = gradient_of(rank, std::ssize(exact));
      for (std::size_t i = 0; i < exact.size(); ++i)
        exact[i] += gradient[i] / static_cast<double>(job.size());
    }
    std::size_t i = 0;
    for (const Parameter& parameter : kModel) {
      double error = 0;
      double norm = 0;
      for (const std::size_t end = i + parameter.numel; i < end; ++i) {
        error += (average[i] - exact[i]) * (average[i] - exact[i]);
        norm += exact[i] * exact[i];
      }
      const double bound = parameter.settings.exact() ? 1e-12 : parameter.settings.bits == 8 ? 2e-4 : 0.035;
      EXPECT_LE(error, bound * norm) << "parameter " << parameter.key;
    }
  }
}

TEST_P(Layouts, SegmentsAndBucketsDoNotChangeTheResult) {
  const Values expected = run({.hosts = GetParam()}).average;
  EXPECT_TRUE(run({.hosts = GetParam(), .limits = kHugeSegments}).average == expected);
  EXPECT_TRUE(run({.hosts = GetParam(), .parameters_per_bucket = 1}).average == expected);
  EXPECT_TRUE(run({.hosts = GetParam(), .limits = kHugeSegments, .parameters_per_bucket = 2}).average ==
              expected);
}

TEST_P(Layouts, OneCompressedCopyLeavesEachHost) {
  const Hosts& hosts = GetParam();
  const Parameter parameter{256 * 600, kFourBits, 1};
  const Outcome outcome = run({.hosts = hosts, .parameters = {parameter}});
  const auto packed =
      static_cast<double>(codec::packed_size(kFourBits, codec::Dtype::kFloat32, parameter.numel));
  const double per_host = 2 * packed * (1 - 1 / static_cast<double>(hosts.size()));
  for (const std::vector<int>& ranks : hosts) {
    for (const int rank : ranks) {
      double sent = 0;
      for (const auto& [link, bytes] : outcome.bytes) {
        if (link.first == rank && std::ranges::count(ranks, link.second) == 0)
          sent += static_cast<double>(bytes);
      }
      const double share = per_host / static_cast<double>(ranks.size());
      EXPECT_NEAR(sent, share, 0.03 * share) << "rank " << rank;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Pipeline, Layouts,
                         testing::Values(Hosts{{0}, {1}}, Hosts{{0}, {1}, {2}, {3}, {4}},
                                         Hosts{{0, 2}, {1, 3}}, Hosts{{0, 1, 2}, {3}},
                                         Hosts{{0, 1, 2, 3, 4}, {5, 6, 7}}, Hosts{{0}, {1, 2}, {3, 4, 5}}));

TEST(Pipeline, ThreadsDoNotChangeTheResult) {
  Job job{.hosts = {{0}, {1}},
          .limits = {8 << 20, 1 << 20},
          .parameters = {{500'001, kFourBits, 1}, {77, {}, 2}}};
  const Values expected = run(job).average;
  job.threads = 3;
  EXPECT_TRUE(run(job).average == expected);
}

TEST(Pipeline, ScalesFollowTheirValuesThroughSegmentsAndThreads) {
  constexpr std::int64_t kRows = 301;
  constexpr std::int64_t kColumns = 1303;
  std::vector<std::uint8_t> codes(kRows + kColumns);
  for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = 160 + codec::mix(0, i) % 3;
  Job job{.hosts = {{0, 1}, {2}},
          .limits = {8 << 20, 1 << 20},
          .parameters = {{77, {}, 1}, {kRows * kColumns, {codec::Codec::kHadamard, 8, 256}, 2}}};
  const Values unscaled = run(job).average;
  job.parameters[1].scales = {codes.data(), kRows, kColumns};
  const Values scaled = run(job).average;
  EXPECT_FALSE(scaled == unscaled);
  for (std::size_t i = 0; i < scaled.size(); ++i) ASSERT_NEAR(scaled[i], unscaled[i], 0.1) << i;

  job.threads = 3;
  EXPECT_TRUE(run(job).average == scaled);
  job.limits = {1 << 16, 1 << 14};
  EXPECT_TRUE(run(job).average == scaled);
}

}  // namespace
}  // namespace cgx::collective
