#pragma once

// Plain values: reading into a sum, dividing and writing.

namespace cgx::codec {
namespace {

inline void put(Sum sum, int index, Floats values) {
  const Floats weighted = values * sum.weight;
  store(sum.add ? load(sum.values + index) + weighted : weighted, sum.values + index);
}

inline void put_first(int lanes, Sum sum, int index, Floats values) {
  const Floats weighted = values * sum.weight;
  for (int lane = 0; lane < lanes; ++lane) {
    float& place = sum.values[index + lane];
    place = sum.add ? place + weighted[lane] : weighted[lane];
  }
}

inline void put_constant(Sum sum, int count, float value) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) put(sum, index, splat(value));
  put_first(count - index, sum, index, splat(value));
}

template <Dtype Type>
Floats load_as(const std::byte* from) {
  if constexpr (Type == Dtype::kFloat16) return load_float16(from);
  if constexpr (Type == Dtype::kBFloat16) return as<Floats>(load_halfwords(from) << 16);
  return load(from);
}

template <Dtype Type>
void store_as(Floats values, std::byte* to) {
  if constexpr (Type == Dtype::kFloat16) {
    store_float16(values, to);
  } else if constexpr (Type == Dtype::kBFloat16) {
    const auto bits = as<Words>(values);
    const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    store_halfwords(as<Ints>(magnitude_of(values)) > 0x7f800000 ? Words{} + 0x7fc0 : rounded, to);
  } else {
    store(values, to);
  }
}

// These two handle whole vectors, and return how many values that was.
template <Dtype Type>
int read_vectors(const std::byte* from, int count, Sum sum) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes, from += kLanes * size_of(Type)) {
    prefetch_beyond(from);
    put(sum, index, load_as<Type>(from));
  }
  return index;
}

template <Dtype Type>
int write_vectors(const float* values, int count, std::byte* to) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes, to += kLanes * size_of(Type)) {
    prefetch_beyond(to);
    store_as<Type>(load(values + index), to);
  }
  return index;
}

inline void read(const std::byte* from, Dtype dtype, int count, Sum sum) {
  const int done = dtype == Dtype::kFloat32   ? read_vectors<Dtype::kFloat32>(from, count, sum)
                   : dtype == Dtype::kFloat16 ? read_vectors<Dtype::kFloat16>(from, count, sum)
                                              : read_vectors<Dtype::kBFloat16>(from, count, sum);
  sum.values += done;
  if (done < count) kScalarKernels.read(from + done * size_of(dtype), dtype, count - done, sum);
}

inline void write(const float* values, int count, Dtype dtype, std::byte* to) {
  const int done = dtype == Dtype::kFloat32   ? write_vectors<Dtype::kFloat32>(values, count, to)
                   : dtype == Dtype::kFloat16 ? write_vectors<Dtype::kFloat16>(values, count, to)
                                              : write_vectors<Dtype::kBFloat16>(values, count, to);
  if (done < count) kScalarKernels.write(values + done, count - done, dtype, to + done * size_of(dtype));
}

inline void divide(float* values, int count, float divisor) {
  int index = 0;
  if (has_exact_reciprocal(divisor)) {
    const float reciprocal = 1 / divisor;
    for (; index + kLanes <= count; index += kLanes) store(load(values + index) * reciprocal, values + index);
  } else {
    for (; index + kLanes <= count; index += kLanes) store(load(values + index) / divisor, values + index);
  }
  for (; index < count; ++index) values[index] /= divisor;
}

template <Dtype Type>
std::int64_t sum_vectors(const Piece& original, std::span<const Source> sources, float divisor,
                         std::byte* to) {
  constexpr int kVectors = 8;
  constexpr std::int64_t kVectorBytes = kLanes * size_of(Type);
  const Piece piece = original;  // a store through `to` could change the original, for all the compiler knows
  const std::int64_t strips = piece.numel / (kVectors * kLanes);
  const float reciprocal = has_exact_reciprocal(divisor) ? 1 / divisor : 0;
  for (std::int64_t offset = 0; offset < strips * kVectors * kVectorBytes;
       offset += kVectors * kVectorBytes) {
    Floats sums[kVectors];
    CGX_UNROLL
    for (Floats& sum : sums) sum = splat(-0.0F);  // adding to -0 changes nothing, not even a zero
    for (const Source& source : sources) {
      const std::byte* from = locate(source, piece) + offset;
      CGX_UNROLL
      for (int i = 0; i < kVectors; ++i) sums[i] += load_as<Type>(from + i * kVectorBytes) * source.weight;
    }
    if (reciprocal != 0) {
      CGX_UNROLL
      for (Floats& sum : sums) sum *= reciprocal;
    } else {
      CGX_UNROLL
      for (Floats& sum : sums) sum /= divisor;
    }
    CGX_UNROLL
    for (int i = 0; i < kVectors; ++i) store_as<Type>(sums[i], to + offset + i * kVectorBytes);
  }
  return strips * kVectors * kLanes;
}

inline std::int64_t sum_plain(const Piece& piece, Dtype dtype, std::span<const Source> sources, float divisor,
                              std::byte* to) {
  return dtype == Dtype::kFloat32   ? sum_vectors<Dtype::kFloat32>(piece, sources, divisor, to)
         : dtype == Dtype::kFloat16 ? sum_vectors<Dtype::kFloat16>(piece, sources, divisor, to)
                                    : sum_vectors<Dtype::kBFloat16>(piece, sources, divisor, to);
}

}  // namespace
}  // namespace cgx::codec
