#pragma once

// A sketch stands for a tensor in a few hundred numbers. Each value gets a random sign of its own, and is
// added to one of kWidth sums. So a sketch is linear, and its squared norm is the tensor's to about 6 %,
// whatever pattern the values have. The distance between two sketches is thus about that between their
// tensors.
//
// The tensor is cut into folds of kWidth values, and each fold is turned by some places before it is added.
// Without that, a column of a matrix could fall wholly to one sum.
//
// The CPU's and the GPU's kernels both follow the arithmetic here, and give the same bits.

#include <span>

#include "ops/codec/format.h"

namespace cgx::codec {

// Values that lie end to end.
struct Series {
  const std::byte* values = nullptr;
  std::int64_t numel = 0;
  Dtype dtype = Dtype::kFloat32;
};

namespace sketch {

inline constexpr int kWidth = 512;
inline constexpr int kSamples = 256;

constexpr std::int64_t fold_count(const Series& series) {
  return divide_up(series.numel, kWidth);
}

// Sum number i takes the fold's value number (i + turn) % kWidth. Turns are whole quads, and the golden ratio
// spreads those of any evenly spaced folds.
constexpr int turn_of(std::int64_t fold) {
  return static_cast<int>(static_cast<std::uint32_t>(fold) * 0x9e3779b9U >> 25) * 4;
}
static_assert(kWidth == 4 << (32 - 25));

// One word has the signs of two neighbouring sums for a sheaf of folds: the even sum's in its lower half.
inline constexpr int kSheafFolds = 32;

constexpr std::uint64_t sign_word(std::uint64_t seed, std::int64_t sheaf, int pair) {
  return mix(mix(seed, sheaf), pair);
}

// `signs` is half of such a word, and `fold` counts within the sheaf.
CGX_PORTABLE float with_sign(float value, std::uint32_t signs, int fold) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) ^ (signs << fold & 0x80000000));
}

// Folds are summed in order within a stretch, and then the stretches are. A call has about 512 stretches,
// which keep a GPU busy and take 1 MiB of its memory however large the model is.
inline std::int64_t stretch_folds(std::span<const Series> all) {
  std::int64_t folds = 0;
  for (const Series& series : all) folds += fold_count(series);
  return std::max<std::int64_t>(4, divide_up(folds, std::int64_t{512} * kSheafFolds)) * kSheafFolds;
}

// How many sums a GPU keeps while it sketches.
inline std::int64_t stretch_sum_count(std::span<const Series> all) {
  const std::int64_t length = stretch_folds(all);
  std::int64_t stretches = 0;
  for (const Series& series : all) stretches += divide_up(fold_count(series), length);
  return stretches * kWidth;
}

// Which value is sample number `index`. Each shift picks others.
constexpr std::int64_t place_of(int index, std::uint64_t shift, std::int64_t numel) {
  return static_cast<std::int64_t>(((mix(1, index) >> 2) + shift) % numel);
}

}  // namespace sketch

// Writes sketch::kWidth sums for each series. The signs follow from `seed`.
void write_sketches(std::span<const Series> all, std::uint64_t seed, float* sums);

// Writes sketch::kSamples single values of each series, or zeros if it is empty.
void write_samples(std::span<const Series> all, std::uint64_t shift, float* samples);

}  // namespace cgx::codec
