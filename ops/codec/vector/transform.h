#pragma once

// The Walsh-Hadamard transform of a block, and sums over it, in the reference's order. A block is a grid of
// vectors. A pass over its rows does the short strides and a pass over its columns the long ones, each in
// registers. The caller's work on single vectors is fused into those passes.

namespace cgx::codec {
namespace {

// These two finish a stage on all vectors before they start the next. A processor looks too few instructions
// ahead to find that parallelism itself.

// The stages whose pairs lie within a vector.
template <int Count, int Stride = 1>
[[gnu::always_inline]] inline void transform_lanes(Floats* vectors) {
  if constexpr (Stride < kLanes) {
    alignas(Floats) static constexpr auto kSigns = [] {
      std::array<float, kLanes> signs{};
      for (int lane = 0; lane < kLanes; ++lane) signs[lane] = (lane & Stride) == 0 ? 1 : -1;
      return signs;
    }();
    CGX_UNROLL
    for (int i = 0; i < Count; ++i) {
      vectors[i] = multiply_add(vectors[i], load(&kSigns), exchange<Stride>(vectors[i]));
    }
    transform_lanes<Count, 2 * Stride>(vectors);
  }
}

// The stages whose pairs are whole vectors.
template <int Count, int Stride = 1>
[[gnu::always_inline]] inline void transform_vectors(Floats* vectors) {
  if constexpr (Stride < Count) {
    CGX_UNROLL
    for (int pair = 0; pair < Count / 2; ++pair) {
      const int i = pair / Stride * 2 * Stride + pair % Stride;
      const Floats low = vectors[i];
      const Floats high = vectors[i + Stride];
      vectors[i] = low + high;
      vectors[i + Stride] = low - high;
    }
    transform_vectors<Count, 2 * Stride>(vectors);
  }
}

// Joins the upper half of the terms to the lower half until one is left.
template <Floats (*Join)(Floats, Floats), int Count, int Stride = 1>
[[gnu::always_inline]] inline Floats fold_vectors(const Floats* terms) {
  if constexpr (Count == 1) {
    return terms[0];
  } else {
    return Join(fold_vectors<Join, Count / 2, 2 * Stride>(terms),
                fold_vectors<Join, Count / 2, 2 * Stride>(terms + Stride));
  }
}

template <int Size>
struct Grid {
  static constexpr int kVectors = Size / kLanes;
  static constexpr int kColumns = std::min(kVectors, kRowVectors);
  static constexpr int kRows = kVectors / kColumns;

  // Fills the grid with input(vector), and does the first half of the transform.
  template <typename Input>
  [[gnu::always_inline]] void transform_rows(Input input) {
    for (int first = 0; first < kVectors; first += kColumns) {
      Floats row[kColumns];
      CGX_UNROLL
      for (int i = 0; i < kColumns; ++i) row[i] = input(first + i);
      transform_lanes<kColumns>(row);
      transform_vectors<kColumns>(row);
      CGX_UNROLL
      for (int i = 0; i < kColumns; ++i) vectors[first + i] = row[i];
    }
  }

  // Does the second half, and calls output(vector, values).
  template <typename Output>
  [[gnu::always_inline]] void transform_columns(Output output) {
    const auto transform_column = [&](int first) {
      Floats column[kRows];
      CGX_UNROLL
      for (int i = 0; i < kRows; ++i) column[i] = vectors[first + i * kColumns];
      transform_vectors<kRows>(column);
      CGX_UNROLL
      for (int i = 0; i < kRows; ++i) output(first + i * kColumns, column[i]);
    };
    if constexpr (kRows == 1) {
      CGX_UNROLL
      for (int column = 0; column < kColumns; ++column) transform_column(column);
    } else {
      for (int column = 0; column < kColumns; ++column) transform_column(column);
    }
  }

  Floats vectors[kVectors];
};

template <int Size>
class Signs {
 public:
  void draw(std::uint64_t block_seed, int round) {
    for (int word = 0; word < kWords; ++word) words_[word] = hadamard::sign_word(block_seed, round, word);
  }

  Floats flip(int vector, Floats values) const {
    return flip_signs(values, reinterpret_cast<const std::uint8_t*>(words_), vector);
  }

 private:
  static constexpr int kWords = (Size + 63) / 64;
  std::uint64_t words_[kWords];
};

// A sum of products over a block, in the order that format.h lays down.
template <int Size>
class ProductSum {
 public:
  static constexpr int kTerms = Size / hadamard::kQuarters / kLanes;

  // Takes the vectors of a block in order.
  void add(unsigned vector, Floats first, Floats second) {
    sums_[vector % kTerms] = multiply_add(first, second, sums_[vector % kTerms]);
  }
  float total() const { return fold_lanes<plus>(fold_vectors<plus, kTerms>(sums_)); }
  float peak() const { return fold_lanes<maximum>(fold_vectors<maximum, kTerms>(sums_)); }

 private:
  Floats sums_[kTerms] = {};
};

}  // namespace
}  // namespace cgx::codec
