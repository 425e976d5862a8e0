#pragma once

#include <span>
#include <vector>

#include "ops/codec/combine.h"
#include "ops/collective/segmenter.h"
#include "ops/collective/topology.h"

namespace cgx::collective {

// Where each shard of one segment lies in this host's buffers. Reusing a layout reuses its memory.
class Layout {
 public:
  void assign(const Topology& topology, std::span<const Slice> slices, codec::Dtype dtype);

  std::span<const codec::Piece> pieces(const ShardRange& shards) const {
    return {pieces_.data() + starts_[shards.begin].piece, pieces_.data() + starts_[shards.end].piece};
  }

  // Both in bytes, and for the forms that messages take.
  std::int64_t offset(const ShardRange& shards, codec::Form form) const {
    return starts_[shards.begin].offset(form);
  }
  std::size_t size(const ShardRange& shards, codec::Form form) const {
    return starts_[shards.end].offset(form) - offset(shards, form);
  }

 private:
  struct Start {
    std::size_t piece = 0;
    std::int64_t raw = 0;
    std::int64_t packed = 0;

    std::int64_t offset(codec::Form form) const { return form == codec::Form::kRaw ? raw : packed; }
  };

  std::vector<codec::Piece> pieces_;
  std::vector<Start> starts_;  // of each shard, and then the end
};

}  // namespace cgx::collective
