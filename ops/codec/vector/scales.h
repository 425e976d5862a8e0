#pragma once

// Measuring the scales of rows and columns, and applying them. ops/codec/scales.h has the arithmetic.

#include "ops/codec/vector/plain.h"

namespace cgx::codec {
namespace {

template <Dtype Type>
Floats load_magnitudes(const std::byte* from) {
  const Floats sizes = magnitude_of(load_as<Type>(from));
  return as<Ints>(sizes) < 0x7f800000 ? sizes : Floats{};
}

template <Dtype Type>
float sum_row_of(const std::byte* from, std::int64_t count) {
  constexpr int kVectors = scales::kRowSums / kLanes;
  constexpr std::size_t kVectorBytes = kLanes * size_of(Type);
  Floats sums[kVectors];
  CGX_UNROLL
  for (Floats& sum : sums) sum = Floats{};  // an initializer becomes a slow `rep stos`
  for (; count >= scales::kRowSums; count -= scales::kRowSums) {
    CGX_UNROLL
    for (Floats& sum : sums) {
      prefetch_beyond(from);
      sum += load_magnitudes<Type>(from);
      from += kVectorBytes;
    }
  }
  CGX_UNROLL
  for (Floats& sum : sums) {
    if (count >= kLanes) {
      sum += load_magnitudes<Type>(from);
      from += kVectorBytes;
    } else if (count > 0) {
      std::array<std::byte, kVectorBytes> padded{};
      std::memcpy(padded.data(), from, count * size_of(Type));
      sum += load_magnitudes<Type>(padded.data());
    }
    count -= kLanes;
  }
  CGX_UNROLL
  for (int half = kVectors / 2; half > 0; half /= 2) {
    CGX_UNROLL
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return fold_lanes<plus>(sums[0]);
}

inline float sum_row(const std::byte* from, Dtype dtype, std::int64_t count) {
  return dtype == Dtype::kFloat32   ? sum_row_of<Dtype::kFloat32>(from, count)
         : dtype == Dtype::kFloat16 ? sum_row_of<Dtype::kFloat16>(from, count)
                                    : sum_row_of<Dtype::kBFloat16>(from, count);
}

template <Dtype Type>
void add_row_of(const std::byte* from, std::int64_t count, float reciprocal, float* relative,
                float* squares) {
  const std::size_t row_bytes = count * size_of(Type);
  std::int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes, from += kLanes * size_of(Type)) {
    prefetch(reinterpret_cast<std::uintptr_t>(from) + row_bytes + kChunk * sizeof(float));
    const Floats sizes = load_magnitudes<Type>(from);
    store(load(relative + index) + sizes * reciprocal, relative + index);
    store(load(squares + index) + sizes * sizes, squares + index);
  }
  if (index < count)
    kScalarKernels.add_row(from, Type, count - index, reciprocal, relative + index, squares + index);
}

inline void add_row(const std::byte* from, Dtype dtype, std::int64_t count, float reciprocal, float* relative,
                    float* squares) {
  (dtype == Dtype::kFloat32   ? add_row_of<Dtype::kFloat32>
   : dtype == Dtype::kFloat16 ? add_row_of<Dtype::kFloat16>
                              : add_row_of<Dtype::kBFloat16>)(from, count, reciprocal, relative, squares);
}

// scales::factor, but for the code 0. A code's lowest bit falls on the mantissa's highest, which the addend
// mends.
template <Direction Way>
Floats powers_for(Words codes) {
  constexpr unsigned kEven = (scales::kExponentOffset + (Way == Direction::kDivide ? scales::kOne : 0)) << 23;
  constexpr unsigned kOdd = kEven - (1U << 22) + scales::kRootOfTwo;
  const Words addends = as<Ints>(codes << 31) < 0 ? Words{} + kOdd : Words{} + kEven;
  return as<Floats>(Way == Direction::kDivide ? addends - (codes << 22) : addends + (codes << 22));
}

template <Dtype Type, Direction Way>
void rescale_as(const std::byte* from, const RowPart& part, std::byte* to) {
  auto [count, dtype, direction, row_factor, column_codes] = part;  // copies, which stay in registers
  for (; count >= kLanes; count -= kLanes, column_codes += kLanes) {
    const Words codes = load_bytes(column_codes);
    const Floats values = load_as<Type>(from);
    const Floats powers = powers_for<Way>(codes);
    if constexpr (Way == Direction::kDivide) {
      store_as<Type>(values * row_factor * powers, to);
    } else {
      const Floats product = values * (codes != 0 ? powers : Floats{}) * row_factor;
      const Floats limit = splat(largest_finite(Type));
      store_as<Type>(minimum(limit, maximum(-limit, product)), to);
    }
    from += kLanes * size_of(Type);
    to += kLanes * size_of(Type);
  }
  if (count > 0) kScalarKernels.rescale(from, {count, dtype, direction, row_factor, column_codes}, to);
}

template <Direction Way>
void rescale_one_way(const std::byte* from, const RowPart& part, std::byte* to) {
  (part.dtype == Dtype::kFloat32   ? rescale_as<Dtype::kFloat32, Way>
   : part.dtype == Dtype::kFloat16 ? rescale_as<Dtype::kFloat16, Way>
                                   : rescale_as<Dtype::kBFloat16, Way>)(from, part, to);
}

inline void rescale_part(const std::byte* from, const RowPart& part, std::byte* to) {
  (part.direction == Direction::kDivide ? rescale_one_way<Direction::kDivide>
                                        : rescale_one_way<Direction::kMultiply>)(from, part, to);
}

}  // namespace
}  // namespace cgx::codec
