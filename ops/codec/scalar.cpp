// The reference: one value at a time, written to be read. The other kernels are tested against it.

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "ops/codec/half.h"
#include "ops/codec/kernels.h"

namespace cgx::codec {
namespace {

using Block = std::array<float, kChunk>;

struct HadamardBlock {
  int size;
  int bits;
  Dtype dtype;
  std::uint64_t seed;
};

HadamardBlock block_of(const HadamardRun& run, int index) {
  return {run.size, run.bits, run.dtype, run.seed_of(index)};
}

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
  for (int i = 0; i < count; ++i, from += size_of(dtype)) {
    float value = 0;
    if (dtype == Dtype::kFloat32) {
      std::memcpy(&value, from, sizeof value);
    } else {
      std::uint16_t half = 0;
      std::memcpy(&half, from, sizeof half);
      value = dtype == Dtype::kFloat16 ? from_float16(half) : from_bfloat16(half);
    }
    put(sum, i, value);
  }
}

void write(const float* values, int count, Dtype dtype, std::byte* to) {
  for (int i = 0; i < count; ++i, to += size_of(dtype)) {
    if (dtype == Dtype::kFloat32) {
      std::memcpy(to, &values[i], sizeof(float));
    } else {
      const std::uint16_t half = dtype == Dtype::kFloat16 ? to_float16(values[i]) : to_bfloat16(values[i]);
      std::memcpy(to, &half, sizeof half);
    }
  }
}

void divide(float* values, int count, float divisor) {
  for (int i = 0; i < count; ++i) values[i] /= divisor;
}

hadamard::Energy sum_of_products(const Block& first, const Block& second, int size) {
  const int terms = size / hadamard::kQuarters;
  std::array<float, kChunk / hadamard::kQuarters> sums{};
  for (int i = 0; i < size; ++i) sums[i % terms] = std::fma(first[i], second[i], sums[i % terms]);
  const float peak = *std::max_element(sums.begin(), sums.begin() + terms);
  for (int half = terms / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return {sums[0], peak};
}

void flip_signs(Block& values, const HadamardBlock& block, int round) {
  for (int i = 0; i < block.size; ++i) {
    if (((hadamard::sign_word(block.seed, round, i / 64) >> (i % 64)) & 1) != 0) values[i] = -values[i];
  }
}

void transform(Block& values, int size) {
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
float quantize_hadamard(Block& values, const HadamardBlock& block, std::byte* codes) {
  float largest = 0;
  for (int i = 0; i < block.size; ++i) largest = larger(std::fabs(values[i]), largest);
  const hadamard::Energy unscaled = sum_of_products(values, values, block.size);
  if (hadamard::overflows(unscaled, largest, block.dtype)) return NAN;
  if (largest == 0) return 0;

  const float prescale = hadamard::prescale_for(unscaled);
  for (int i = 0; i < block.size; ++i) values[i] *= prescale;
  const hadamard::Energy energy = sum_of_products(values, values, block.size);
  const int rounds = hadamard::rounds_for(energy);
  for (int round = 0; round < rounds; ++round) {
    flip_signs(values, block, round);
    transform(values, block.size);
  }

  const hadamard::Levels levels = hadamard::levels_for(block.bits);
  const hadamard::Quantizer quantizer =
      hadamard::quantizer_for(levels, block.bits, energy, block.size, rounds);
  Block rounded;
  for (int i = 0; i < block.size; ++i) {
    const int magnitude = quantizer.magnitude(values[i]);
    const int sign = std::signbit(values[i]) ? 1 << (block.bits - 1) : 0;
    set_code(codes, block.bits, i, sign | magnitude);
    rounded[i] = hadamard::signed_level(levels, block.bits, sign | magnitude);
  }
  return hadamard::header_for(energy, sum_of_products(values, rounded, block.size).total, prescale, rounds);
}

void encode_block(const float* values, const HadamardBlock& block, std::byte* to) {
  Block copy;
  std::copy_n(values, block.size, copy.begin());
  std::byte* codes = to + hadamard::kHeaderBytes;
  std::fill_n(codes, code_bytes(block.size, block.bits), std::byte{0});
  const float header = quantize_hadamard(copy, block, codes);
  std::memcpy(to, &header, sizeof header);
}

void decode_block(const std::byte* from, const HadamardBlock& block, const Sum& sum) {
  float header = 0;
  std::memcpy(&header, from, sizeof header);
  if (header == 0 || !is_finite(header)) {
    for (int i = 0; i < block.size; ++i) put(sum, i, header == 0 ? 0 : NAN);
    return;
  }

  const hadamard::Levels levels = hadamard::levels_for(block.bits);
  Block values;
  for (int i = 0; i < block.size; ++i) {
    const unsigned code = get_code(from + hadamard::kHeaderBytes, block.bits, i);
    values[i] = hadamard::signed_level(levels, block.bits, code);
  }
  for (int round = header < 0 ? 1 : 0; round >= 0; --round) {
    transform(values, block.size);
    flip_signs(values, block, round);
  }
  for (int i = 0; i < block.size; ++i) {
    put(sum, i, saturate(values[i] * std::fabs(header), largest_finite(block.dtype)));
  }
}

void encode_hadamard(const float* values, const HadamardRun& run, std::byte* to) {
  for (int i = 0; i < run.blocks; ++i)
    encode_block(values + i * run.size, block_of(run, i), to + i * run.stride());
}

void decode_hadamard(const std::byte* from, const HadamardRun& run, Sum sum) {
  for (int i = 0; i < run.blocks; ++i, sum.values += run.size) {
    decode_block(from + i * run.stride(), block_of(run, i), sum);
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

void decode_minmax(const std::byte* codes, int count, int bits, const minmax::Header& header, Dtype dtype,
                   Sum sum) {
  for (int i = 0; i < count; ++i) {
    const float value = minmax::value_of(header, get_code(codes, bits, i));
    put(sum, i, minmax::is_finite(header) ? saturate(value, largest_finite(dtype)) : NAN);
  }
}

}  // namespace

const Kernels kScalarKernels = {
    "scalar",        read,        write,         divide,       nullptr, encode_hadamard,
    decode_hadamard, widen_range, encode_minmax, decode_minmax};

}  // namespace cgx::codec
