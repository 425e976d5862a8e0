#pragma once

// Adding values to a sketch. ops/codec/sketch.h has the arithmetic.

#include "ops/codec/vector/plain.h"

namespace cgx::codec {
namespace {

template <Dtype Type>
void add_signed_as(const std::byte* from, int count, const std::uint32_t* signs, int fold, float* sums) {
  for (; count >= kLanes; count -= kLanes, signs += kLanes, sums += kLanes, from += kLanes * size_of(Type)) {
    prefetch_beyond(from);
    const Words flips = as<Words>(load(signs)) << fold & 0x80000000;
    store(load(sums) + as<Floats>(as<Words>(load_as<Type>(from)) ^ flips), sums);
  }
  if (count > 0) kScalarKernels.add_signed(from, Type, count, signs, fold, sums);
}

inline void add_signed(const std::byte* from, Dtype dtype, int count, const std::uint32_t* signs, int fold,
                       float* sums) {
  (dtype == Dtype::kFloat32   ? add_signed_as<Dtype::kFloat32>
   : dtype == Dtype::kFloat16 ? add_signed_as<Dtype::kFloat16>
                              : add_signed_as<Dtype::kBFloat16>)(from, count, signs, fold, sums);
}

}  // namespace
}  // namespace cgx::codec
