// The reference: one value at a time, written to be read. The other kernels are tested against it.

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "ops/codec/half.h"
#include "ops/codec/kernels.h"
#include "ops/codec/sketch.h"

namespace cgx::codec {
namespace {

using BlockValues = std::array<float, kChunk>;

void put(const Sum& sum, int index, float value) {
  sum.values[index] = sum.add ? sum.values[index] + sum.weight * value : sum.weight * value;
}

unsigned get_code(const std::byte* codes, int bits, int index) {
  const int byte = index * bits / 8;
  const int shift = index * bits % 8;
  auto window = std::to_integer<unsigned>(codes[byte]);
  if (shift + bits > 8) window |= std::to_integer<unsigned>(codes[byte + 1]) << 8;
  return (window >> shift) & ((1U << bits) - 1);
}

// The codes must start as zeros.
void set_code(std::byte* codes, int bits, int index, unsigned code) {
  const int byte = index * bits / 8;
  const int shift = index * bits % 8;
  codes[byte] |= static_cast<std::byte>(code << shift);
  if (shift + bits > 8) codes[byte + 1] |= static_cast<std::byte>(code >> (8 - shift));
}

void read(const std::byte* from, Dtype dtype, int count, Sum sum) {
  for (int i = 0; i < count; ++i) put(sum, i, load_value(from, dtype, i));
}

void write(const float* values, int count, Dtype dtype, std::byte* to) {
  for (int i = 0; i < count; ++i) store_value(values[i], dtype, i, to);
}

void divide(float* values, int count, float divisor) {
  for (int i = 0; i < count; ++i) values[i] /= divisor;
}

hadamard::Energy sum_of_products(const BlockValues& first, const BlockValues& second, int size) {
  const int terms = size / hadamard::kQuarters;
  std::array<float, kChunk / hadamard::kQuarters> sums{};
  for (int i = 0; i < size; ++i) sums[i % terms] = std::fma(first[i], second[i], sums[i % terms]);
  const float peak = *std::max_element(sums.begin(), sums.begin() + terms);
  for (int half = terms / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return {sums[0], peak};
}

void flip_signs(BlockValues& values, int size, std::uint64_t seed, int round) {
  for (int i = 0; i < size; ++i) {
    if (((hadamard::sign_word(seed, round, i / 64) >> (i % 64)) & 1) != 0) values[i] = -values[i];
  }
}

void transform(BlockValues& values, int size) {
  for (int stride = 1; stride < size; stride *= 2) {
    for (int start = 0; start < size; start += 2 * stride) {
      for (int i = start; i < start + stride; ++i) {
        const float low = values[i];
        const float high = values[i + stride];
        values[i] = low + high;
        values[i + stride] = low - high;
      }
    }
  }
}

// Sets the codes and returns the header.
float quantize_hadamard(BlockValues& values, const HadamardRun& run, std::uint64_t seed, std::byte* codes) {
  float largest = 0;
  for (int i = 0; i < run.size; ++i) largest = larger(std::fabs(values[i]), largest);
  const hadamard::Energy unscaled = sum_of_products(values, values, run.size);
  if (hadamard::overflows(unscaled, largest, run.dtype)) return NAN;
  if (largest == 0) return 0;

  const float prescale = hadamard::prescale_for(unscaled);
  for (int i = 0; i < run.size; ++i) values[i] *= prescale;
  const hadamard::Energy energy = sum_of_products(values, values, run.size);
  const int rounds = hadamard::rounds_for(energy);
  for (int round = 0; round < rounds; ++round) {
    flip_signs(values, run.size, seed, round);
    transform(values, run.size);
  }

  const hadamard::Levels levels = hadamard::levels_for(run.bits);
  const hadamard::Quantizer quantizer = hadamard::quantizer_for(levels, run.bits, energy, run.size, rounds);
  BlockValues rounded;
  for (int i = 0; i < run.size; ++i) {
    const int magnitude = quantizer.magnitude(values[i]);
    const int sign = std::signbit(values[i]) ? 1 << (run.bits - 1) : 0;
    set_code(codes, run.bits, i, sign | magnitude);
    rounded[i] = hadamard::signed_level(levels, run.bits, sign | magnitude);
  }
  return hadamard::header_for(energy, sum_of_products(values, rounded, run.size).total, prescale, rounds);
}

void encode_hadamard(const float* values, const HadamardRun& run, std::byte* to) {
  for (int block = 0; block < run.blocks; ++block, values += run.size, to += run.stride()) {
    BlockValues copy;
    std::copy_n(values, run.size, copy.begin());
    std::fill_n(to, run.stride(), std::byte{0});
    const float header = quantize_hadamard(copy, run, run.seed_of(block), to + hadamard::kHeaderBytes);
    std::memcpy(to, &header, sizeof header);
  }
}

void decode_block(const std::byte* from, const HadamardRun& run, std::uint64_t seed, const Sum& sum) {
  float header = 0;
  std::memcpy(&header, from, sizeof header);
  if (header == 0 || !is_finite(header)) {
    for (int i = 0; i < run.size; ++i) put(sum, i, header == 0 ? 0 : NAN);
    return;
  }

  const hadamard::Levels levels = hadamard::levels_for(run.bits);
  BlockValues values;
  for (int i = 0; i < run.size; ++i) {
    const unsigned code = get_code(from + hadamard::kHeaderBytes, run.bits, i);
    values[i] = hadamard::signed_level(levels, run.bits, code);
  }
  for (int round = header < 0 ? 1 : 0; round >= 0; --round) {
    transform(values, run.size);
    flip_signs(values, run.size, seed, round);
  }
  for (int i = 0; i < run.size; ++i) {
    put(sum, i, saturate(values[i] * std::fabs(header), largest_finite(run.dtype)));
  }
}

void decode_hadamard(const std::byte* from, const HadamardRun& run, Sum sum) {
  for (int i = 0; i < run.blocks; ++i, sum.values += run.size) {
    decode_block(from + i * run.stride(), run, run.seed_of(i), sum);
  }
}

void widen_range(const float* values, int count, minmax::Range& range) {
  for (const float value : std::span(values, count)) {
    range = {smaller(value, range.low), larger(value, range.high), range.has_nan || std::isnan(value)};
  }
}

void encode_minmax(const float* values, int count, int bits, const minmax::Quantizer& quantizer,
                   std::byte* codes) {
  std::fill_n(codes, code_bytes(count, bits), std::byte{0});
  for (int i = 0; i < count; ++i) set_code(codes, bits, i, quantizer.code(values[i]));
}

void decode_minmax(const std::byte* codes, int count, int bits, const minmax::BlockHeader& header,
                   Dtype dtype, Sum sum) {
  for (int i = 0; i < count; ++i) {
    const float value = minmax::value_of(header, get_code(codes, bits, i));
    put(sum, i, minmax::is_finite(header) ? saturate(value, largest_finite(dtype)) : NAN);
  }
}

float sum_row(const std::byte* from, Dtype dtype, std::int64_t count) {
  std::array<float, scales::kRowSums> sums{};
  for (std::int64_t i = 0; i < count; ++i)
    sums[i % scales::kRowSums] += scales::magnitude(load_value(from, dtype, i));
  for (int half = scales::kRowSums / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

void add_row(const std::byte* from, Dtype dtype, std::int64_t count, float reciprocal, float* relative,
             float* squares) {
  for (std::int64_t i = 0; i < count; ++i) {
    const float size = scales::magnitude(load_value(from, dtype, i));
    relative[i] += size * reciprocal;
    squares[i] += size * size;
  }
}

void rescale_part(const std::byte* from, const RowPart& part, std::byte* to) {
  const auto [count, dtype, direction, row, codes] = part;
  for (std::int64_t i = 0; i < count; ++i) {
    const float column = scales::factor(codes[i], direction);
    store_value(scales::rescaled(load_value(from, dtype, i), row, column, direction, dtype), dtype, i, to);
  }
}

void add_signed(const std::byte* from, Dtype dtype, int count, const std::uint32_t* signs, int fold,
                float* sums) {
  for (int i = 0; i < count; ++i) sums[i] += sketch::with_sign(load_value(from, dtype, i), signs[i], fold);
}

}  // namespace

const Kernels kScalarKernels = {
    "scalar",    read,          write,         divide,  nullptr, encode_hadamard, decode_hadamard,
    widen_range, encode_minmax, decode_minmax, sum_row, add_row, rescale_part,    add_signed};

}  // namespace cgx::codec
