#pragma once

#include "ops/codec/vector/codes.h"
#include "ops/codec/vector/plain.h"

namespace cgx::codec {
namespace {

inline void widen_range(const float* values, int count, minmax::Range& range) {
  Floats low = splat(range.low);
  Floats high = splat(range.high);
  Floats poison = {};  // zero times a value is NaN unless the value is finite
  int index = 0;
  for (; index + 4 * kLanes <= count; index += 4 * kLanes) {
    Floats four[4];
    CGX_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = load(values + index + i * kLanes);
    low = minimum(low, minimum(minimum(four[0], four[1]), minimum(four[2], four[3])));
    high = maximum(high, maximum(maximum(four[0], four[1]), maximum(four[2], four[3])));
    poison += four[0] * 0.0F * four[1] * four[2] * four[3];
  }
  for (; index < count && count >= kLanes; index += kLanes) {
    // The last vector may overlap the one before, which does a range no harm.
    const Floats one = load(values + std::min(index, count - kLanes));
    low = minimum(low, one);
    high = maximum(high, one);
    poison += one * 0.0F;
  }
  range = {fold_lanes<minimum>(low), fold_lanes<maximum>(high),
           range.has_nan || fold_lanes<plus>(poison) != 0};
  if (count < kLanes) kScalarKernels.widen_range(values, count, range);
}

inline void encode_minmax(const float* values, int count, int bits, const minmax::Quantizer& quantizer,
                          std::byte* codes) {
  constexpr int kBatch = CodeWriter::kBatchCodes;
  const CodeWriter writer(bits);
  const float low = quantizer.header.low;
  const float steps_per_unit = quantizer.steps_per_unit;
  const auto write_batch = [&](const float* batch, std::byte* to) {
    const auto code = [&](int vector) {
      if (vector * kLanes % kLineFloats == 0) prefetch_beyond(batch + vector * kLanes);
      return truncate((load(batch + vector * kLanes) - low) * steps_per_unit + 0.5F);
    };
    const Words bytes = narrow({code(0), code(1), code(2), code(3)});
    return writer.write({&bytes, 1}, to);
  };

  std::byte* const end = codes + code_bytes(count, bits);
  int index = 0;
  for (; index + kBatch <= count; index += kBatch) codes = write_batch(values + index, codes);
  if (index < count) {
    float rest[kBatch];
    std::fill_n(rest, kBatch, low);
    std::copy(values + index, values + count, rest);
    codes = write_batch(rest, codes);
  }
  // A batch of 16 codes can end in the middle of a word.
  if (codes < end) std::fill(codes, end, std::byte{0});
}

inline void decode_minmax(const std::byte* codes, int count, int bits, const minmax::BlockHeader& header,
                          Dtype dtype, Sum sum) {
  if (!minmax::is_finite(header)) return put_constant(sum, count, NAN);
  const CodeReader reader(bits);
  const std::uint32_t top = (1U << bits) - 1;
  const float low = header.low;
  const float step = header.step;
  const float limit = largest_finite(dtype);
  const auto decode = [&](int vector) {
    return clamp(low + to_floats(reader.read(codes, vector) & top) * step, limit);
  };

  const int vectors = count / kLanes;
  for (int vector = 0; vector < vectors; ++vector) {
    prefetch_beyond(sum.values + vector * kLanes);
    put(sum, vector * kLanes, decode(vector));
  }
  if (count % kLanes != 0) put_first(count % kLanes, sum, vectors * kLanes, decode(vectors));
}

}  // namespace
}  // namespace cgx::codec
