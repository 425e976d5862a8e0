#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/collective/device.h"
#include "ops/collective/plan.h"
#include "ops/transport/transport.h"

namespace cgx::collective {

// What a pipeline runs on. All of it must outlive the pipeline.
struct Links {
  Device* device = nullptr;
  transport::Transport* within_host = nullptr;
  transport::Transport* between_hosts = nullptr;  // may lend memory only in a flat topology
};

// How a pipeline runs. It must be the same on all ranks.
struct Schedule {
  static constexpr int kMostSlots = 8;

  // The GPU's: as few segments as `scratch_bytes` allow, as each costs the host several launches.
  static Schedule for_gpu(const Topology& topology, codec::Form offer_form, bool is_serial,
                          std::int64_t scratch_bytes);

  SegmentLimits limits;
  codec::Form offer_form = codec::Form::kRaw;  // packed, to compress within a host too
  // For StreamTransports. One stream runs everything in order, so nothing is gained by overlapping segments,
  // and each call costs the host time. There is then one slot, whose steps reuse one outbox, exchange by
  // collectives, and decode once, at the end.
  bool is_serial = false;

  int slots() const { return is_serial ? 1 : kMostSlots; }

  // A slot's scratch memory: all that it sends from, and all that it receives into.
  std::size_t outbox_bytes(const Topology& topology) const;
  std::size_t inbox_bytes(const Topology& topology) const;
  std::size_t offer_bytes(const Topology& topology) const;
  // Lowers the limits until all slots fit in `scratch_bytes`, but never below one block.
  void fit(const Topology& topology, std::int64_t scratch_bytes);
};

// Takes one segment at a time through its Plan. Each step ends by starting an exchange, and the next begins
// by waiting for it. reduce_scatter.cpp and all_gather.cpp have the steps.
class Slot {
 public:
  static constexpr int kChannels = 4;

  Slot(const Topology& topology, const Links& links, const Schedule& schedule, int number, std::byte* outbox);

  // Plans the segment, and posts every receive.
  void open(const Reduction& reduction, std::span<const Slice> slices);

  void offer();
  void scatter();
  void reduce();

  void share();
  void relay();
  void finish();

  // Waits until all that was sent has left. Comes before the next `open`, and may be repeated.
  void flush();

 private:
  using Messages = std::span<const transport::Message>;

  // One of the plan's exchanges, with a channel to carry it.
  class Port {
   public:
    enum class Pattern : std::uint8_t { kMessages, kAllToAll, kAllGather };

    Port(transport::Transport& transport, int number)
        : transport_(transport), channel_(transport.open(number)) {}

    void open(const Plan::Exchange& exchange, Pattern pattern, std::byte* from, std::byte* into);
    void send();
    Messages receive();
    transport::Channel* operator->() const { return channel_.get(); }

   private:
    Messages place(std::span<const Plan::PlannedMessage> planned, std::byte* buffer);

    transport::Transport& transport_;
    std::unique_ptr<transport::Channel> channel_;
    const Plan::Exchange* exchange_ = nullptr;
    Pattern pattern_ = Pattern::kMessages;
    std::byte* from_ = nullptr;
    std::byte* into_ = nullptr;
    std::vector<transport::Message> messages_;
  };

  enum class Stage : std::uint8_t { kOffer, kHostSum, kTotal };

  void add_host_sources();
  void decode(Messages messages, const Plan::Exchange& exchange, const ShardRange& shards,
              const ShardRange& except);
  void decode(const ShardRange& shards, const ShardRange& except, const std::byte* packed);
  // Combines `sources_` over `shards`, less a range that lies within them, in one call of the device.
  void combine(const ShardRange& shards, const ShardRange& except, float divisor,
               const codec::Destination& destination);
  codec::Source own_values() const { return {.form = codec::Form::kTensor, .data = reduction_->data}; }
  codec::Destination tensor() const { return {.form = codec::Form::kTensor, .data = reduction_->data}; }
  std::uint64_t seed(Stage stage, int sender) const;

  const Topology& topology_;
  const Schedule& schedule_;
  Device& device_;
  std::byte* const totals_;  // these three make up the outbox
  std::byte* const host_sums_;
  std::byte* const offers_;
  std::size_t inbox_bytes_;
  std::shared_ptr<std::byte[]> inbox_;

  // After the buffers, so that a failed exchange ends before its memory goes.
  Port offer_port_;
  Port host_sum_port_;
  Port total_port_;
  Port relay_port_;

  const Reduction* reduction_ = nullptr;  // until flushed
  Plan plan_;
  Messages neighbours_values_;
  std::vector<codec::Source> sources_;
  std::vector<codec::Piece> pieces_;
};

}  // namespace cgx::collective
