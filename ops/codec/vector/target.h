#pragma once

// The vector kernels are written once, in steps.h and the files that it includes, on a dozen primitives. The
// file of each instruction set includes this header, defines the primitives and then includes steps.h.
//
// An instruction set is turned on by a pragma after this header, not by a compiler flag. With a flag, the
// inline functions of the headers below would be compiled for it too, and the linker might keep that copy for
// callers on any processor. For the same reason the shared files include nothing but each other.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include "ops/codec/kernels.h"

#define CGX_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define CGX_BEGIN_TARGET(features) \
  CGX_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CGX_END_TARGET CGX_PRAGMA(clang attribute pop)
#else
#define CGX_BEGIN_TARGET(features) CGX_PRAGMA(GCC push_options) CGX_PRAGMA(GCC target(features))
#define CGX_END_TARGET CGX_PRAGMA(GCC pop_options)
#endif

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#ifdef CGX_SANITIZED
#define CGX_UNROLL  // with a check on every access, unrolled code takes minutes to compile
#else
#define CGX_UNROLL CGX_PRAGMA(GCC unroll 16)
#endif
// Unrolled, some loops are reordered by GCC until they spill.
#define CGX_KEEP_LOOP CGX_PRAGMA(GCC unroll 1)

namespace cgx::codec {

// Row i has the sign bit set in lane j if bit j of i is set.
template <int Lanes>
alignas(64) inline constexpr auto kSignMasks = [] {
  std::array<std::array<std::uint32_t, Lanes>, 1 << Lanes> masks{};
  for (unsigned row = 0; row < masks.size(); ++row) {
    for (int lane = 0; lane < Lanes; ++lane) masks[row][lane] = (row >> lane) << 31;
  }
  return masks;
}();

}  // namespace cgx::codec
