#pragma once

// The Walsh-Hadamard transform of a block, and sums over it, in the reference's order. A block is a grid of
// vectors. A pass over its rows does the short strides and a pass over its columns the long ones, each in
// registers. The caller's work on single vectors is fused into those passes.

namespace cgx::codec {
namespace {

// The stages whose pairs lie within a vector.
template <int Stride = 1>
[[gnu::always_inline]] inline Floats transform_lanes(Floats values) {
  if constexpr (Stride == kLanes) {
    return values;
  } else {
    alignas(Floats) static constexpr auto kSigns = [] {
      std::array<float, kLanes> signs{};
      for (int lane = 0; lane < kLanes; ++lane) signs[lane] = (lane & Stride) == 0 ? 1 : -1;
      return signs;
    }();
    return transform_lanes<2 * Stride>(multiply_add(values, load(&kSigns), exchange<Stride>(values)));
  }
}

// The stages whose pairs are whole vectors.
template <int Count>
[[gnu::always_inline]] inline void transform_vectors(Floats* vectors) {
  if constexpr (Count > 1) {
    transform_vectors<Count / 2>(vectors);
    transform_vectors<Count / 2>(vectors + Count / 2);
    CGX_UNROLL for (int i = 0; i < Count / 2; ++i) {
      const Floats low = vectors[i];
      const Floats high = vectors[i + Count / 2];
      vectors[i] = low + high;
      vectors[i + Count / 2] = low - high;
    }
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
      CGX_UNROLL for (int i = 0; i < kColumns; ++i) row[i] = transform_lanes(input(first + i));
      transform_vectors<kColumns>(row);
      CGX_UNROLL for (int i = 0; i < kColumns; ++i) vectors[first + i] = row[i];
    }
  }

  // Does the second half, and calls output(vector, values).
  template <typename Output>
  [[gnu::always_inline]] void transform_columns(Output output) {
    for_each_column([&](int first) {
      Floats column[kRows];
      transform_column(first, column);
      CGX_UNROLL for (int i = 0; i < kRows; ++i) output(first + i * kColumns, column[i]);
    });
  }

  // The same, and returns the sum over the block of what `output` returns.
  template <typename Output>
  [[gnu::always_inline]] float transform_columns_and_sum(Output output) {
    Floats sums[kColumns];
    for_each_column([&](int first) {
      Floats column[kRows];
      transform_column(first, column);
      CGX_UNROLL for (int i = 0; i < kRows; ++i) column[i] = output(first + i * kColumns, column[i]);
      sums[first] = fold_vectors<plus, kRows>(column);
    });
    return fold_lanes<plus>(fold_vectors<plus, kColumns>(sums));
  }

  [[gnu::always_inline]] void transform_column(int first, Floats* column) const {
    CGX_UNROLL for (int i = 0; i < kRows; ++i) column[i] = vectors[first + i * kColumns];
    transform_vectors<kRows>(column);
  }

  template <typename Visit>
  [[gnu::always_inline]] static void for_each_column(Visit visit) {
    if constexpr (kRows == 1) {
      CGX_UNROLL for (int column = 0; column < kColumns; ++column) visit(column);
    } else {
      for (int column = 0; column < kColumns; ++column) visit(column);
    }
  }

  Floats vectors[kVectors];
};

template <int Size>
class Signs {
 public:
  Signs(std::uint64_t block_seed, int round) {
    CGX_UNROLL for (int word = 0; word < kWords; ++word) words_[word] =
        hadamard::sign_word(block_seed, round, word);
  }

  Floats flip(int vector, Floats values) const {
    return flip_signs(values, reinterpret_cast<const std::uint8_t*>(words_), vector);
  }

 private:
  static constexpr int kWords = (Size + 63) / 64;
  std::uint64_t words_[kWords];
};

}  // namespace
}  // namespace cgx::codec
