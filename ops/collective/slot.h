#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/collective/device.h"
#include "ops/collective/layout.h"
#include "ops/transport/transport.h"

namespace cgx::collective {

// What a pipeline runs on. All of it must outlive the pipeline.
struct Links {
  Device* device = nullptr;
  transport::Transport* within_host = nullptr;
  transport::Transport* between_hosts = nullptr;  // may lend memory only in a flat topology
  bool compress_within_host = false;
};

// Takes one segment at a time through the all-reduce. The steps, in the words of Topology:
//
//   open     posts every receive.
//   offer    gives each neighbour our values for its part.
//   scatter  sums the host's values for each shard that we handle for another host, packs the sum and sends
//            it to the partner that owns the shard.
//   reduce   sums, for the shards that we own, our host's values and the other hosts' packed sums; packs the
//            total and sends it back to the partners.
//   relay    passes the totals of our whole part on to the neighbours.
//   finish   takes the neighbours' totals.
//
// Every rank, the owner too, decodes the same packed totals, so all end with the same bits. Between hosts a
// value is quantized twice, at any world size. Each step from `scatter` on first waits for the step before
// it on other ranks; with no neighbours, `scatter` and `finish` have nobody to wait for.
class Slot {
 public:
  static constexpr int kChannels = 4;

  // Everything that is sent comes from `outbox`.
  Slot(const Topology& topology, const Links& links, const SegmentLimits& limits, int number,
       std::byte* outbox);

  static std::size_t outbox_bytes(const Topology& topology, const SegmentLimits& limits);

  void open(const Reduction& reduction, std::span<const Slice> slices);
  void offer();
  void scatter();
  void reduce();
  void relay();
  void finish();

  // Waits until all that was sent has left. Comes before the next `open`, and may be repeated.
  void flush();

 private:
  // The messages of one channel, with the shards that each incoming one holds.
  struct Exchange {
    std::unique_ptr<transport::Channel> channel;
    std::vector<transport::Message> messages;
    std::vector<ShardRange> expected;

    void add(int peer, std::byte* data, std::size_t size);
    void add_incoming(int peer, std::byte* data, std::size_t size, const ShardRange& shards);
    void expect();
    void send();
  };
  enum class Stage : std::uint8_t { kOffer, kScatter, kTotal };

  void expect_contributions();
  void expect_totals();
  void add_host_sources();
  void decode_totals(std::span<const transport::Message> messages, std::span<const ShardRange> shards);
  void decode(const ShardRange& shards, const std::byte* packed);
  void combine(const ShardRange& shards, float divisor, const codec::Destination& destination);
  std::uint64_t seed(Stage stage, int sender) const;
  std::size_t packed_size(const ShardRange& shards) const;
  std::byte* packed_in(std::byte* buffer, const ShardRange& shards) const;

  const Topology& topology_;
  Device& device_;
  const codec::Form offer_form_;

  std::byte* const totals_;
  std::byte* const host_sums_;
  std::byte* const offers_;
  std::shared_ptr<std::byte[]> inbox_;
  std::size_t inbox_bytes_ = 0;

  // After the buffers, so that a failed exchange ends before its memory goes.
  Exchange offered_;
  Exchange scattered_;
  Exchange reduced_;
  Exchange relayed_;

  const Reduction* reduction_ = nullptr;  // until flushed
  Layout layout_;
  std::span<const transport::Message> neighbours_values_;
  std::vector<codec::Source> sources_;
};

}  // namespace cgx::collective
