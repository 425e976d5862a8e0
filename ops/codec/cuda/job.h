#pragma once

// How one call is shared out on a GPU. A thread holds 32 values in registers. A block of up to 1024 values is
// held by a group of 1 to 32 neighbouring threads, so a warp holds one or several blocks: a tile. Warps never
// cooperate.

#include <cstdint>
#include <stdexcept>
#include <string>

#include "ops/codec/format.h"

namespace cgx::codec::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpsPerLaunchBlock = 4;
inline constexpr int kLaunchBlockSize = kWarpsPerLaunchBlock * kWarpSize;
inline constexpr int kThreadValues = 32;
inline constexpr int kTileValues = kWarpSize * kThreadValues;

// A Piece and how it is cut into tiles, in few bytes, so that a whole bucket's fit in a kernel's argument.
struct TiledPiece {
  static constexpr int kBits = 40;  // of each length and offset

  std::uint64_t key;
  std::uint64_t numel : kBits, bits : 8, codec : 8, header_bytes : 8;
  std::uint64_t tensor_offset : kBits, first_block_low : 24;
  std::uint64_t raw_offset : kBits, first_block_high : 24;
  // The groups' sizes are in threads. A short block that is padded needs a group of another size, so it has
  // the last tile to itself. Without such a block, short_group_size is 0.
  std::uint64_t packed_offset : kBits, group_size : 8, short_group_size : 8;
  int block_size;  // kTileValues where it has no bearing on the result
  int end_tile;    // among those of the launch
  std::uint8_t* scale_codes;
  int rows;
  int columns;

  CGX_PORTABLE Piece piece() const {
    return {{static_cast<Codec>(codec), static_cast<int>(bits), block_size},
            static_cast<std::int64_t>(numel),
            key,
            static_cast<std::int64_t>(first_block_high) << 24 | static_cast<std::int64_t>(first_block_low),
            static_cast<std::int64_t>(tensor_offset),
            static_cast<std::int64_t>(raw_offset),
            static_cast<std::int64_t>(packed_offset),
            {scale_codes, rows, columns}};
  }
};

// A Source in half as many bytes as a TiledPiece.
struct alignas(16) Addend {
  std::uintptr_t base;  // data - origin
  std::uint64_t seed;
  float weight;
  Form form;

  CGX_PORTABLE Source source() const {
    return {form, reinterpret_cast<const std::byte*>(base), 0, seed, weight};
  }
};

// The argument of one launch. All the sources come first, and pieces take the room that they leave.
struct Job {
  static constexpr int kRoom = 373;

  int tiles;
  int source_count;
  int first_piece;
  int end_piece;
  Dtype dtype;
  bool unchanged;  // the result is the only source, as it is
  float divisor;
  float reciprocal;  // or 0, unless it gives the same bits
  Destination destination;
  union {
    Addend addends[2 * kRoom];
    TiledPiece pieces[kRoom];
  };
};
static_assert(sizeof(TiledPiece) == 2 * sizeof(Addend));
static_assert(sizeof(Job) <= 24000, "every launch copies all of it, however few its pieces");

// A call with more pieces takes several launches. Sources cannot be shared out like that, as the sum would
// have to be kept somewhere in float32.
inline int pieces_per_launch(std::size_t sources) {
  constexpr std::size_t kMost = 2 * (Job::kRoom - 1);
  if (sources <= kMost) return Job::kRoom - static_cast<int>(sources + 1) / 2;
  throw std::runtime_error("lightning-cgx can sum compressed values from at most " + std::to_string(kMost) +
                           " ranks or hosts on a GPU, got " + std::to_string(sources) +
                           ". Use a smaller group, or bits=32");
}

}  // namespace cgx::codec::cuda
