#pragma once

// How one call is shared out on a GPU. A thread holds 32 values in registers. A block of up to 1024 values is
// held by a group of 1 to 32 neighbouring threads, so a warp holds one or several blocks: a tile. Warps never
// cooperate.

#include <cstdint>

#include "ops/codec/format.h"

namespace cgx::codec::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpsPerLaunchBlock = 4;
inline constexpr int kThreadValues = 32;
inline constexpr int kTileValues = kWarpSize * kThreadValues;

// How a piece is cut into tiles.
struct Tiling {
  std::int64_t first_tile;  // among those of the whole call
  std::int64_t end_tile;
  int block_size;    // kTileValues where no operand holds codes
  int block_stride;  // in bytes, when packed
  int group_size;    // in threads
  // A short block that is padded needs a group of another size, so it has the last tile to itself.
  int short_group_size;  // or 0
};

struct TiledPiece {
  Piece piece;
  Tiling tiling;
};

// A list that travels with the kernel's arguments if it is short, and in device memory if not.
template <typename Item, int Capacity>
struct List {
  int size;
  const Item* on_device;
  Item items[Capacity];

  CGX_PORTABLE const Item& operator[](int index) const {
    return (size > Capacity ? on_device : items)[index];
  }
};

struct Job {
  std::int64_t tiles;
  Dtype dtype;
  bool unchanged;  // the result is the only source, as it is
  float divisor;
  float reciprocal;  // or 0, unless it gives the same bits
  Destination destination;
  List<Source, 64> sources;
  List<TiledPiece, 160> tasks;
};
static_assert(sizeof(Job) <= 32764, "CUDA's limit on a kernel's arguments");

}  // namespace cgx::codec::cuda
