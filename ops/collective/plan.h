#pragma once

#include <span>
#include <vector>

#include "ops/codec/combine.h"
#include "ops/collective/segmenter.h"
#include "ops/collective/topology.h"

namespace cgx::collective {

// Who sends what to whom for one segment, and where it lies in this rank's buffers. A plan only computes: it
// knows no device and no transport. There are four exchanges, in the words of Topology:
//
//   reduce-scatter   offers      within a host    our values, to the neighbour that handles them
//                    host sums   between hosts    their sum over this host, to the partner that owns it
//   all-gather       totals      between hosts    the sum over all hosts, from its owner to the partners
//                    relays      within a host    the totals of our part, to the neighbours
class Plan {
 public:
  // A message: some shards, at `offset` bytes into the buffer that the exchange sends from or receives into.
  struct PlannedMessage {
    int peer = 0;
    ShardRange shards;
    std::size_t offset = 0;
    std::size_t size = 0;
  };

  struct Exchange {
    std::vector<PlannedMessage> sends;
    std::vector<PlannedMessage> receives;
    // The receiving buffer has a place of this size for each neighbour or each host, ours included.
    std::size_t stride = 0;
  };

  Plan(const Topology& topology, codec::Form offer_form) : topology_(topology), offer_form_(offer_form) {}

  // Reuses the memory of the last segment's plan. If there is `room` for it, and the hosts are of one size,
  // all shards are padded to the size of the largest.
  void assign(std::span<const Slice> slices, codec::Dtype dtype, const SegmentLimits& room = {});

  // Then the first two exchanges are all-to-alls, and the others all-gathers, in parts of their stride.
  bool is_padded() const { return is_padded_; }

  const Exchange& offers() const { return offers_; }
  const Exchange& host_sums() const { return host_sums_; }  // sent from a buffer that holds our part alone
  const Exchange& totals() const { return totals_; }        // both sent and received within our part
  const Exchange& relays() const { return relays_; }

  std::span<const codec::Piece> pieces(const ShardRange& shards) const {
    return {pieces_.data() + starts_[shards.begin].piece, pieces_.data() + starts_[shards.end].piece};
  }
  // Both in bytes, for a buffer that holds all the shards in that form.
  std::int64_t offset(const ShardRange& shards, codec::Form form = codec::Form::kPacked) const {
    return starts_[shards.begin].offset(form);
  }
  std::size_t size(const ShardRange& shards, codec::Form form = codec::Form::kPacked) const {
    return starts_[shards.end].offset(form) - offset(shards, form);
  }

 private:
  struct Start {
    std::size_t piece = 0;
    std::int64_t raw = 0;
    std::int64_t packed = 0;
    std::int64_t offset(codec::Form form) const { return form == codec::Form::kRaw ? raw : packed; }
  };

  void cut_pieces(std::span<const Slice> slices, codec::Dtype dtype);
  bool pad(const SegmentLimits& room);
  void list_messages();

  const Topology& topology_;
  const codec::Form offer_form_;
  std::vector<codec::Piece> pieces_;
  std::vector<Start> starts_;  // of each shard, and then the end
  bool is_padded_ = false;
  Exchange offers_;
  Exchange host_sums_;
  Exchange totals_;
  Exchange relays_;
};

}  // namespace cgx::collective
