// What an all-reduce costs one rank, on layouts too large to run: nothing is computed and nothing is sent.

#include <gtest/gtest.h>

#include <numeric>

#include "ops/collective/pipeline.h"

namespace cgx::collective {
namespace {

constexpr codec::Settings kFourBits = {codec::Codec::kHadamard, 4, 256};
constexpr std::int64_t kScratchBytes = 64 << 20;

struct Cost {
  std::size_t scratch_bytes = 0;
};

class IdleDevice final : public Device {
 public:
  explicit IdleDevice(Cost& cost) : cost_(cost) {}

  void combine(std::span<const codec::Piece> /*pieces*/, codec::Dtype /*dtype*/,
               std::span<const codec::Source> /*sources*/, float /*divisor*/,
               const codec::Destination& /*destination*/) override {}

  std::shared_ptr<std::byte[]> allocate(std::size_t bytes) override {
    cost_.scratch_bytes += bytes;
    return std::shared_ptr<std::byte[]>(new std::byte[bytes]);
  }

 private:
  Cost& cost_;
};

class IdleTransport final : public transport::Transport {
 public:
  std::unique_ptr<transport::Channel> open(int /*number*/) override {
    return std::make_unique<IdleChannel>();
  }
  void abort() noexcept override {}

 private:
  struct IdleChannel final : transport::Channel {
    using Messages = std::span<const transport::Message>;
    void expect(Messages messages) override { incoming.assign(messages.begin(), messages.end()); }
    void send(Messages /*messages*/) override {}
    Messages receive() override { return incoming; }
    void release() override {}
    void flush() override {}
    std::vector<transport::Message> incoming;
  };
};

std::vector<std::vector<int>> hosts_of(const std::vector<int>& sizes) {
  std::vector<std::vector<int>> hosts;
  int first = 0;
  for (const int size : sizes) {
    std::vector<int>& ranks = hosts.emplace_back(size);
    std::iota(ranks.begin(), ranks.end(), first);
    first += size;
  }
  return hosts;
}

Cost cost_of(const Topology& topology, Schedule schedule, const Reduction& reduction) {
  Cost cost;
  IdleDevice device(cost);
  IdleTransport transport;
  schedule.fit(topology, kScratchBytes);
  Pipeline(topology, {&device, &transport, &transport}, schedule).run(reduction);
  return cost;
}

TEST(Cost, ScratchMemoryKeepsToItsBoundOnAnyLayout) {
  // Parameters of a few blocks cannot be shared out evenly, and fill some ranks' shards more than others.
  Reduction reduction{.parameters = {{40'000'000, {}, 1}, {40'000'000, kFourBits, 2}}};
  for (std::uint64_t key = 3; key < 1500; ++key) reduction.parameters.push_back({1000, {}, key});

  std::vector<int> mixed(40, 8);
  mixed.insert(mixed.end(), {7, 5, 3, 1});
  for (const auto& sizes :
       {std::vector{1, 1}, {2, 1}, {8, 8}, std::vector(128, 1), std::vector(128, 2), mixed}) {
    const int ranks = std::accumulate(sizes.begin(), sizes.end(), 0);
    for (const int rank : {0, ranks / 2, ranks - 1}) {
      for (const codec::Form form : {codec::Form::kRaw, codec::Form::kPacked}) {
        const Cost cost = cost_of({hosts_of(sizes), rank}, {{64 << 20, 16 << 20}, form}, reduction);
        EXPECT_LE(cost.scratch_bytes, kScratchBytes) << "rank " << rank << " of " << ranks;
      }
    }
  }
}

}  // namespace
}  // namespace cgx::collective
