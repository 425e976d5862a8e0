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

// Called for each vector of a pass, this fetches its share of upcoming values, if `Passes` split the work.
template <int Passes = 1>
[[gnu::always_inline]] inline void prefetch_upcoming(std::uintptr_t upcoming, std::size_t vector) {
  if (vector * kLanes % (Passes * kLineFloats) == 0) prefetch(upcoming + vector * sizeof(Floats) / Passes);
}

template <int Size>
[[gnu::flatten]] hadamard::Energy energy_of(const float* values) {
  ProductSum<Size> squares;
  CGX_UNROLL
  for (int quarter = 0; quarter < hadamard::kQuarters; ++quarter) {
    CGX_UNROLL
    for (int vector = 0; vector < Size / hadamard::kQuarters / kLanes; ++vector, values += kLanes) {
      squares.add(vector, load(values), load(values));
    }
  }
  return {squares.total(), squares.peak()};
}

// One round of encoding. It may work in place.
template <int Size>
[[gnu::noinline, gnu::flatten]] void rotate(const float* values, const Signs<Size>& signs,
                                            std::uintptr_t upcoming, float* to) {
  Grid<Size> grid;
  grid.transform_rows([&](int vector) {
    prefetch_upcoming<2>(upcoming, vector);
    return signs.flip(vector, load(values + vector * kLanes));
  });
  grid.transform_columns([&](int vector, Floats rotated) { store(rotated, to + vector * kLanes); });
}

// Finds the codes, a byte each, and returns the overlap.
template <int Size, typename Level>
[[gnu::noinline, gnu::flatten]] float round_to_levels(const float* rotated,
                                                      const hadamard::Quantizer& original, int bits,
                                                      std::uintptr_t upcoming, Words* batches) {
  using SignedBytes = std::int8_t __attribute__((vector_size(sizeof(Words))));
  constexpr int kBatch = CodeWriter::kBatchVectors;
  constexpr int kBatches = Size / CodeWriter::kBatchCodes;
  constexpr int kStep = std::max(kBatch, ProductSum<Size>::kTerms);
  const hadamard::Quantizer quantizer = original;
  const Level level(bits);
  const Words sign_bits = Words{} + (0x01010101U << (bits - 1));
  ProductSum<Size> overlap;
  // Staying with a few terms of the sum through all quarters keeps them in registers.
  CGX_UNROLL
  for (int term = 0; term < kStep; term += kBatch) {
    CGX_KEEP_LOOP
    for (std::size_t batch = term / kBatch; batch < kBatches; batch += kStep / kBatch) {
      Words values[kBatch];
      Words magnitudes[kBatch];
      CGX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        prefetch_upcoming<2>(upcoming, batch * kBatch + i);
        values[i] = load<Words>(rotated + (batch * kBatch + i) * kLanes);
        const Floats size = magnitude_of(as<Floats>(values[i]));
        const Floats coarse = multiply_add(size, splat(quantizer.coarse), splat(quantizer.coarse_start));
        magnitudes[i] = truncate(minimum(minimum(size * quantizer.fine, splat(quantizer.top)), coarse));
        overlap.add(term + i, size, level(magnitudes[i]));
      }
      batches[batch] =
          narrow(magnitudes) | (as<Words>(as<SignedBytes>(narrow_signs(values)) < 0) & sign_bits);
    }
  }
  return overlap.total();
}

// What is known of a block before it is rounded.
template <int Size>
struct BlockPlan {
  const float* values;  // null if the header says it all
  hadamard::Energy energy;
  float prescale;
  int rounds;
  hadamard::Quantizer quantizer;
  Signs<Size> signs;
  float overlap;
};

// Prescales the block into `scratch`, or finds that it is all zeros or overflows; `energy.total` is then its
// header.
template <int Size>
[[gnu::noinline]] void plan_unusual_block(BlockPlan<Size>& plan, Dtype dtype, float* scratch) {
  Floats magnitudes = {};
  for (int i = 0; i < Size; i += kLanes)
    magnitudes = maximum(magnitudes, magnitude_of(load(plan.values + i)));
  const float largest = fold_lanes<maximum>(magnitudes);
  if (const bool overflows = hadamard::overflows(plan.energy, largest, dtype); overflows || largest == 0) {
    plan.values = nullptr;
    plan.energy.total = overflows ? NAN : 0;
    return;
  }
  plan.prescale = hadamard::prescale_for(plan.energy);
  for (int i = 0; i < Size; i += kLanes) store(load(plan.values + i) * plan.prescale, scratch + i);
  plan.values = scratch;
  plan.energy = energy_of<Size>(scratch);
}

// Planning a block and finding its header are chains of slow, dependent steps. So each is done for all blocks
// together, apart from the long passes between them, which would have to wait.
template <int Size, typename Level>
void encode_run(const float* values, const HadamardRun& original, std::byte* to) {
  // A store through `to` could change the original, for all the compiler knows.
  const HadamardRun run = original;
  const hadamard::Levels levels = hadamard::levels_for(run.bits);
  BlockPlan<Size> plans[kChunk / Size];
  alignas(Floats) float prescaled[kChunk / Size][Size];

  for (int block = 0; block < run.blocks; ++block) {
    BlockPlan<Size>& plan = plans[block];
    plan.values = values + block * Size;
    plan.energy = energy_of<Size>(plan.values);
    plan.prescale = 1;
    plan.signs.draw(run.seed_of(block), 0);
  }

  for (int block = 0; block < run.blocks; ++block) {
    BlockPlan<Size>& plan = plans[block];
    if (!hadamard::is_ordinary(plan.energy, run.dtype)) plan_unusual_block(plan, run.dtype, prescaled[block]);
    if (plan.values == nullptr) continue;
    plan.rounds = hadamard::rounds_for(plan.energy);
    plan.quantizer = hadamard::quantizer_for(levels, run.bits, plan.energy, Size, plan.rounds);
  }

  alignas(Floats) float rotated[Size];
  Words batches[kChunk / Size][Size / CodeWriter::kBatchCodes];
  for (int block = 0; block < run.blocks; ++block) {
    BlockPlan<Size>& plan = plans[block];
    if (plan.values == nullptr) continue;
    const std::uintptr_t upcoming = run.upcoming + block * sizeof rotated;  // each pass fetches half
    rotate(plan.values, plan.signs, upcoming, rotated);
    if (plan.rounds == 2) {
      plan.signs.draw(run.seed_of(block), 1);
      rotate(rotated, plan.signs, upcoming, rotated);
    }
    plan.overlap = round_to_levels<Size, Level>(rotated, plan.quantizer, run.bits,
                                                upcoming + sizeof rotated / 2, batches[block]);
  }

  const CodeWriter writer(run.bits);
  for (int block = 0; block < run.blocks; ++block, to += run.stride()) {
    const BlockPlan<Size>& plan = plans[block];
    std::byte* codes = to + hadamard::kHeaderBytes;
    if (plan.values == nullptr) {
      store(plan.energy.total, to);
      std::memset(codes, 0, code_bytes(Size, run.bits));
    } else {
      store(hadamard::header_for(plan.energy, plan.overlap, plan.prescale, plan.rounds), to);
      writer.write(batches[block], codes);
    }
  }
}

// Whether a block can be decoded with its scale and weight as one factor, and without saturating.
inline bool is_mild(float scale, float weight, float largest_sum, float limit) {
  return scale * largest_sum < limit && weight <= 1 && scale * weight > 0x1p-100F;
}

template <int Size, typename Level>
[[gnu::flatten]] void decode_run(const std::byte* from, const HadamardRun& original, Sum sum) {
  const HadamardRun run = original;
  const CodeReader reader(run.bits);
  const Level level(run.bits);
  const Words to_sign_bit = Words{} + (32 - run.bits);
  const float limit = largest_finite(run.dtype);
  // No transformed value can exceed this, even after two rounds.
  const float largest_sum =
      hadamard::level(hadamard::levels_for(run.bits), (1 << (run.bits - 1)) - 1) * Size * 64;
  Signs<Size> all_signs[kChunk / Size];
  for (int block = 0; block < run.blocks; ++block) all_signs[block].draw(run.seed_of(block), 0);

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
      Signs<Size> signs;
      signs.draw(run.seed_of(block), 1);
      grid.transform_columns(
          [&](int vector, Floats values) { grid.vectors[vector] = signs.flip(vector, values); });
      grid.transform_rows([&](int vector) { return grid.vectors[vector]; });
    }

    const Signs<Size>& signs = all_signs[block];
    const float scale = std::fabs(header);
    const float factor = scale * sum.weight;
    float* const to = sum.values;
    if (!is_mild(scale, sum.weight, largest_sum, limit)) {
      grid.transform_columns([&](int vector, Floats values) {
        put(sum, vector * kLanes, clamp(signs.flip(vector, values) * scale, limit));
      });
    } else if (sum.add) {
      grid.transform_columns([&](int vector, Floats values) {
        store(load(to + vector * kLanes) + signs.flip(vector, values) * factor, to + vector * kLanes);
      });
    } else {
      grid.transform_columns([&](int vector, Floats values) {
        store(signs.flip(vector, values) * factor, to + vector * kLanes);
      });
    }
  }
}

template <int Size = hadamard::kMinSize>
void encode_hadamard(const float* values, const HadamardRun& run, std::byte* to) {
  if constexpr (Size < hadamard::kMaxSize) {
    if (run.size > Size) return encode_hadamard<2 * Size>(values, run, to);
  }
  if constexpr (Size < CodeWriter::kBatchCodes) {
    kAvx2Kernels.encode_hadamard(values, run, to);  // only AVX-512's vectors are too long for a block
  } else {
    (LevelTable::holds(run.bits) ? encode_run<Size, LevelTable> : encode_run<Size, LevelFormula>)(values, run,
                                                                                                  to);
  }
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
