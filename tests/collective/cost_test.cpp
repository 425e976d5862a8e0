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
  int launches = 0;
  int collectives = 0;
  int groups = 0;  // of sends and receives
};

class IdleDevice final : public Device {
 public:
  explicit IdleDevice(Cost& cost) : cost_(cost) {}

  void combine(std::span<const codec::Piece> /*pieces*/, codec::Dtype /*dtype*/,
               std::span<const codec::Source> /*sources*/, float /*divisor*/,
               const codec::Destination& /*destination*/) override {
    ++cost_.launches;
  }

  std::shared_ptr<std::byte[]> allocate(std::size_t bytes) override {
    cost_.scratch_bytes += bytes;
    return std::shared_ptr<std::byte[]>(new std::byte[bytes]);
  }

 private:
  Cost& cost_;
};

class IdleTransport final : public transport::StreamTransport {
 public:
  explicit IdleTransport(Cost& cost) : cost_(cost) {}

  void all_to_all(std::byte* /*from*/, std::byte* /*into*/, std::size_t /*size*/) override {
    ++cost_.collectives;
  }
  void all_gather(std::byte* /*parts*/, std::size_t /*size*/) override { ++cost_.collectives; }
  std::unique_ptr<transport::Channel> open(int /*number*/) override {
    return std::make_unique<IdleChannel>(cost_);
  }
  void abort() noexcept override {}

 private:
  struct IdleChannel final : transport::Channel {
    using Messages = std::span<const transport::Message>;
    explicit IdleChannel(Cost& counts) : cost(counts) {}
    void expect(Messages messages) override { incoming.assign(messages.begin(), messages.end()); }
    void send(Messages messages) override { cost.groups += messages.empty() && incoming.empty() ? 0 : 1; }
    Messages receive() override { return incoming; }
    void release() override {}
    void flush() override {}
    Cost& cost;
    std::vector<transport::Message> incoming;
  };

  Cost& cost_;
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

Cost cost_of(const Topology& topology, const Schedule& schedule, const Reduction& reduction) {
  Cost cost;
  IdleDevice device(cost);
  IdleTransport transport(cost);
  Pipeline(topology, {&device, &transport, &transport}, schedule).run(reduction);
  return cost;
}

TEST(Cost, ScratchMemoryKeepsToItsBoundOnAnyLayout) {
  // Parameters of a few blocks cannot be shared out evenly, and fill some ranks' shards more than others.
  Reduction reduction{.parameters = {{40'000'000, {}, 1}}};
  for (std::uint64_t key = 3; key < 1500; ++key) reduction.parameters.push_back({3000, {}, key});

  reduction.parameters.push_back({40'000'000, kFourBits, 2});

  std::vector<int> mixed(40, 8);
  mixed.insert(mixed.end(), {7, 5, 3, 1});
  for (const auto& sizes :
       {std::vector{1, 1}, {2, 1}, {8, 8}, std::vector(128, 1), std::vector(128, 2), mixed}) {
    const int ranks = std::accumulate(sizes.begin(), sizes.end(), 0);
    const int step = ranks == 128 ? 9 : ranks - 1;  // which rank is fullest is a matter of chance
    for (int rank = 0; rank < ranks; rank += step) {
      for (const codec::Form form : {codec::Form::kRaw, codec::Form::kPacked}) {
        const Topology topology(hosts_of(sizes), rank);
        Schedule on_cpu{{64 << 20, 16 << 20}, form};
        on_cpu.fit(topology, kScratchBytes);
        EXPECT_LE(cost_of(topology, on_cpu, reduction).scratch_bytes, kScratchBytes)
            << "rank " << rank << " of " << ranks;
        const Schedule on_gpu = Schedule::for_gpu(topology, form, true, kScratchBytes);
        EXPECT_LE(cost_of(topology, on_gpu, reduction).scratch_bytes, kScratchBytes - (4 << 20))
            << "rank " << rank << " of " << ranks;
      }
    }
  }
}

// One layer of GPT-2, 27 MiB in float32; `layers` of them in one bucket.
Reduction gpt2_bucket(codec::Dtype dtype, int layers) {
  Reduction bucket{.dtype = dtype, .parameters = {}};
  for (int layer = 0; layer < layers; ++layer) {
    for (const std::int64_t numel : {768, 768, 2304, 768, 768, 768, 3072, 768}) {
      bucket.parameters.push_back({numel, {}, bucket.parameters.size()});
    }
    for (const std::int64_t rows : {2304, 768, 3072, 3072}) {
      bucket.parameters.push_back({rows * 768, kFourBits, bucket.parameters.size()});
    }
  }
  return bucket;
}

TEST(Cost, ABucketOnGpusIsOneSegmentAndAFewCalls) {
  struct Row {
    std::vector<int> sizes;
    int launches, collectives, groups;
  };
  const Row table[] = {{{1, 1}, 3, 2, 0},
                       {std::vector(8, 1), 3, 2, 0},
                       {std::vector(32, 1), 3, 2, 0},
                       {{2, 2}, 4, 4, 0},
                       {{8, 8}, 4, 4, 0},
                       {std::vector(8, 8), 4, 4, 0},
                       {{5, 3}, 4, 0, 4}};
  for (const Row& row : table) {
    for (const Reduction& bucket :
         {gpt2_bucket(codec::Dtype::kFloat32, 1), gpt2_bucket(codec::Dtype::kBFloat16, 2)}) {
      for (const codec::Form form : {codec::Form::kRaw, codec::Form::kPacked}) {
        for (const int rank : {0, std::accumulate(row.sizes.begin(), row.sizes.end(), -1)}) {
          const Topology topology(hosts_of(row.sizes), rank);
          const Cost cost = cost_of(topology, Schedule::for_gpu(topology, form, true, kScratchBytes), bucket);
          EXPECT_EQ(std::tuple(cost.launches, cost.collectives, cost.groups),
                    std::tuple(row.launches, row.collectives, row.groups))
              << "row " << &row - table << ", rank " << rank;
        }
      }
    }
  }
}

}  // namespace
}  // namespace cgx::collective
