#pragma once

#include "ops/codec/vector/codes.h"
#include "ops/codec/vector/plain.h"
#include "ops/codec/vector/transform.h"

namespace cgx::codec {
namespace {

// The two ways from a magnitude, in the low bits of a word, to its level. Few levels fit in one vector.
class LevelTable {
 public:
  static bool holds(int bits) { return 1 << (bits - 1) <= kLanes; }

  explicit LevelTable(int bits) : table_(load(kTables[bits - 1].data())) {}
  Floats operator()(Words magnitudes) const { return look_up(table_, magnitudes); }

 private:
  static constexpr auto kTables = [] {
    std::array<std::array<float, kLanes>, 8> tables{};
    for (int bits = 1; bits <= 8; ++bits) {
      for (int lane = 0; lane < kLanes; ++lane) {
        tables[bits - 1][lane] = hadamard::level(hadamard::levels_for(bits), lane % (1 << (bits - 1)));
      }
    }
    return tables;
  }();

  Floats table_;
};

class LevelFormula {
 public:
  explicit LevelFormula(int bits) : levels_(hadamard::levels_for(bits)), top_((1U << (bits - 1)) - 1) {}

  Floats operator()(Words magnitudes) const {
    const Floats steps = to_floats(magnitudes & top_);
    return maximum(multiply_add(steps, splat(2), splat(1)),
                   multiply_add(steps, splat(levels_.slope), splat(-levels_.offset)));
  }

 private:
  hadamard::Levels levels_;
  std::uint32_t top_;
};

inline void prefetch_upcoming(std::uintptr_t upcoming, int vector) {
  if (vector * kLanes % kLineFloats == 0) prefetch(upcoming + vector * sizeof(Floats));
}

template <int Size>
[[gnu::noinline, gnu::flatten]] hadamard::Energy energy_of(const float* values) {
  using Shape = Grid<Size>;
  Floats totals[Shape::kColumns];
  Floats peaks[Shape::kColumns];
  Shape::for_each_column([&](int first) {
    Floats squares[Shape::kRows];
    CGX_UNROLL for (int i = 0; i < Shape::kRows; ++i) {
      const Floats vector = load(values + (first + i * Shape::kColumns) * kLanes);
      squares[i] = vector * vector;
    }
    totals[first] = fold_vectors<plus, Shape::kRows>(squares);
    peaks[first] = fold_vectors<maximum, Shape::kRows>(squares);
  });
  return {fold_lanes<plus>(fold_vectors<plus, Shape::kColumns>(totals)),
          fold_lanes<maximum>(fold_vectors<maximum, Shape::kColumns>(peaks))};
}

// The first of two rounds of encoding. It may work in place.
template <int Size>
[[gnu::noinline, gnu::flatten]] void rotate(const float* values, std::uint64_t seed, float* to) {
  const Signs<Size> signs(seed, 0);
  Grid<Size> grid;
  grid.transform_rows([&](int vector) { return signs.flip(vector, load(values + vector * kLanes)); });
  grid.transform_columns([&](int vector, Floats rotated) { store(rotated, to + vector * kLanes); });
}

// The last round and the rounding. Returns the overlap.
template <int Size, typename Level>
[[gnu::always_inline]] inline float quantize(const float* values, const Signs<Size>& signs,
                                             const hadamard::Quantizer& quantizer, int bits,
                                             std::uintptr_t upcoming, std::byte* to) {
  Grid<Size> grid;
  grid.transform_rows([&](int vector) {
    prefetch_upcoming(upcoming, vector);
    return signs.flip(vector, load(values + vector * kLanes));
  });

  const Level level(bits);
  const Words sign_bit = Words{} + (1U << (bits - 1));
  Words codes[std::max(Size / kLanes, CodeWriter::kBatchVectors)];
  for (int vector = Size / kLanes; vector < CodeWriter::kBatchVectors; ++vector) codes[vector] = Words{};
  const float overlap = grid.transform_columns_and_sum([&](int vector, Floats rotated) {
    const Floats size = magnitude_of(rotated);
    const Floats steps = minimum(size * quantizer.fine, size * quantizer.coarse + quantizer.coarse_start);
    const Words magnitudes = truncate(minimum(steps, splat(quantizer.top)));
    codes[vector] = magnitudes | (as<Words>(as<Ints>(rotated) >> 31) & sign_bit);
    return size * level(magnitudes);
  });

  const CodeWriter writer(bits);
  for (int i = 0; i < Size / kLanes; i += CodeWriter::kBatchVectors) {
    to = writer.write(codes[i], codes[i + 1], codes[i + 2], codes[i + 3], to);
  }
  return overlap;
}

template <int Size, typename Level>
[[gnu::flatten]] void encode_run(const float* run_values, const HadamardRun& original, std::byte* to) {
  const HadamardRun run =
      original;  // a store through `to` could change the original, for all the compiler knows
  // Each energy ends in a long chain of dependent steps. Taken together, the chains overlap.
  hadamard::Energy energies[kChunk / Size];
  for (int block = 0; block < run.blocks; ++block)
    energies[block] = energy_of<Size>(run_values + block * Size);

  for (int block = 0; block < run.blocks; ++block, to += run.stride()) {
    alignas(Floats) float copy[Size];
    const float* values = run_values + block * Size;
    hadamard::Energy energy = energies[block];
    const float prescale = hadamard::prescale_for(energy);
    if (prescale != 1) {
      for (int i = 0; i < Size; i += kLanes) store(load(values + i) * prescale, copy + i);
      values = copy;
      energy = energy_of<Size>(values);
    }
    if (const bool overflows = hadamard::overflows(energy, prescale, run.dtype);
        overflows || energy.total == 0) {
      store(overflows ? NAN : 0.0F, to);
      std::memset(to + hadamard::kHeaderBytes, 0, code_bytes(Size, run.bits));
      continue;
    }

    const int rounds = hadamard::rounds_for(energy);
    if (rounds == 2) {
      rotate<Size>(values, run.seed_of(block), copy);
      values = copy;
    }
    const float overlap =
        quantize<Size, Level>(values, Signs<Size>(run.seed_of(block), rounds - 1),
                              hadamard::quantizer_for(run.bits, energy, Size, rounds), run.bits,
                              run.upcoming + block * Size * sizeof(float), to + hadamard::kHeaderBytes);
    store(hadamard::header_for(energy, overlap, prescale, rounds), to);
  }
}

template <int Size, typename Level>
[[gnu::flatten]] void decode_run(const std::byte* from, const HadamardRun& original, Sum sum) {
  const HadamardRun run = original;
  const CodeReader reader(run.bits);
  const Level level(run.bits);
  const Words to_sign_bit = Words{} + (32 - run.bits);
  const float limit = largest_finite(run.dtype);

  for (int block = 0; block < run.blocks; ++block, from += run.stride(), sum.values += Size) {
    const auto header = load<float>(from);
    if (header == 0 || !is_finite(header)) {
      put_constant(sum, Size, header == 0 ? 0 : NAN);
      continue;
    }

    Grid<Size> grid;
    grid.transform_rows([&](int vector) {
      prefetch_upcoming(run.upcoming + block * Size * sizeof(float), vector);
      const Words codes = reader.read(from + hadamard::kHeaderBytes, vector);
      return as<Floats>(as<Words>(level(codes)) | ((codes << to_sign_bit) & 0x80000000));
    });
    if (header < 0) {
      const Signs<Size> signs(run.seed_of(block), 1);
      grid.transform_columns(
          [&](int vector, Floats values) { grid.vectors[vector] = signs.flip(vector, values); });
      grid.transform_rows([&](int vector) { return grid.vectors[vector]; });
    }
    const Signs<Size> signs(run.seed_of(block), 0);
    const float scale = std::fabs(header);
    grid.transform_columns([&](int vector, Floats values) {
      put(sum, vector * kLanes, clamp(signs.flip(vector, values) * scale, limit));
    });
  }
}

template <int Size = hadamard::kMinSize>
void encode_hadamard(const float* values, const HadamardRun& run, std::byte* to) {
  if constexpr (Size < hadamard::kMaxSize) {
    if (run.size > Size) return encode_hadamard<2 * Size>(values, run, to);
  }
  (LevelTable::holds(run.bits) ? encode_run<Size, LevelTable> : encode_run<Size, LevelFormula>)(values, run,
                                                                                                to);
}

template <int Size = hadamard::kMinSize>
void decode_hadamard(const std::byte* from, const HadamardRun& run, Sum sum) {
  if constexpr (Size < hadamard::kMaxSize) {
    if (run.size > Size) return decode_hadamard<2 * Size>(from, run, sum);
  }
  (LevelTable::holds(run.bits) ? decode_run<Size, LevelTable> : decode_run<Size, LevelFormula>)(from, run,
                                                                                                sum);
}

}  // namespace
}  // namespace cgx::codec
