#include "ops/collective/host_device.h"

#include <algorithm>
#include <new>

namespace cgx::collective {
namespace {

// Less work than this does not pay for waking a thread.
constexpr std::int64_t kMinValuesPerThread = 64 * 1024;

constexpr std::align_val_t kCacheLine{64};

// Removes whole blocks, at least `values` of them if it can, from the front of `piece` and returns them.
codec::Piece take_front(codec::Piece& piece, codec::Dtype dtype, std::int64_t values) {
  const std::int64_t blocks = (values + piece.settings.block_size - 1) / piece.settings.block_size;
  codec::Piece front = piece;
  front.numel = std::min(piece.numel, blocks * piece.settings.block_size);
  piece.numel -= front.numel;
  piece.first_block += blocks;
  piece.tensor_offset += front.numel * codec::size_of(dtype);
  piece.raw_offset += front.numel * codec::size_of(dtype);
  piece.packed_offset += codec::packed_size(piece.settings, dtype, front.numel);
  return front;
}

}  // namespace

void HostDevice::combine(std::span<const codec::Piece> pieces, codec::Dtype dtype,
                         std::span<const codec::Source> sources, float divisor,
                         const codec::Destination& destination) {
  std::int64_t values = 0;
  for (const codec::Piece& piece : pieces) values += piece.numel;
  const auto threads = std::min<std::int64_t>(std::ssize(shares_), values / kMinValuesPerThread);
  if (threads < 2) {
    codec::combine(pieces, dtype, sources, divisor, destination);
    return;
  }
  share_out(pieces, dtype, (values + threads - 1) / threads);
  const auto work = [&](int thread) {
    codec::combine(shares_[thread], dtype, sources, divisor, destination);
  };
  parallel_(static_cast<int>(threads), std::cref(work));
}

void HostDevice::share_out(std::span<const codec::Piece> pieces, codec::Dtype dtype,
                           std::int64_t values_each) {
  for (auto& share : shares_) share.clear();
  std::int64_t given = 0;
  for (codec::Piece piece : pieces) {
    while (piece.numel > 0) {
      auto& share = shares_[given / values_each];
      share.push_back(take_front(piece, dtype, values_each - given % values_each));
      given += share.back().numel;
    }
  }
}

std::shared_ptr<std::byte[]> HostDevice::allocate(std::size_t bytes) {
  return {static_cast<std::byte*>(operator new(bytes, kCacheLine)),
          [](std::byte* memory) { operator delete(memory, kCacheLine); }};
}

}  // namespace cgx::collective
