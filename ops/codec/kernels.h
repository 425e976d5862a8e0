#pragma once

// The steps that `combine` is made of on a CPU. Each instruction set supplies one table of them, and every
// table computes the same bits. No pointer here need be aligned beyond its element type.

#include <cstddef>
#include <cstdint>

#include "ops/codec/format.h"

namespace cgx::codec {

// The most values that a step handles at once: they stay in the first-level cache between steps.
inline constexpr int kChunk = hadamard::kMaxSize;

// Where a step puts what it reads or decodes: values[i] = weight * value, or += if `add`.
struct Sum {
  float* values;
  float weight;
  bool add;
};

struct HadamardBlock {
  int size;  // with padding
  int bits;
  Dtype dtype;
  std::uint64_t seed;
};

struct Kernels {
  void (*read)(const std::byte* from, Dtype dtype, int count, const Sum& sum);
  void (*write)(const float* values, int count, Dtype dtype, std::byte* to);
  void (*divide)(float* values, int count, float divisor);

  // These two take a whole block, from its header on.
  void (*encode_hadamard)(const float* values, const HadamardBlock& block, std::byte* to);
  void (*decode_hadamard)(const std::byte* from, const HadamardBlock& block, const Sum& sum);

  // These take a chunk of a block, and touch code_bytes(count, bits) bytes.
  void (*widen_range)(const float* values, int count, minmax::Range& range);
  void (*encode_minmax)(const float* values, int count, int bits, const minmax::Quantizer& quantizer,
                        std::byte* codes);
  void (*decode_minmax)(const std::byte* codes, int count, int bits, const minmax::Header& header,
                        Dtype dtype, const Sum& sum);
};

extern const Kernels kScalarKernels;

}  // namespace cgx::codec
