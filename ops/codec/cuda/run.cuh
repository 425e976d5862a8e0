#pragma once

// For the kernels that only read a tensor, and sum as they go. A thread takes a run of neighbouring values at
// a time, in one access where it can.

#include <type_traits>

#include "ops/codec/cuda/memory.cuh"

namespace cgx::codec::cuda {

// The accesses that a thread has in flight before it uses the first.
inline constexpr int kRunsAhead = 8;

template <Dtype Type, int Length = 16 / size_of(Type)>
class Run {
 public:
  static constexpr int kLength = Length;
  static constexpr int kValueBytes = size_of(Type);
  static constexpr int kBytes = Length * kValueBytes;

  CGX_DEVICE static bool is_aligned(const std::byte* address) {
    return reinterpret_cast<std::uintptr_t>(address) % kBytes == 0;
  }

  // From an address that `is_aligned`.
  CGX_DEVICE void load(const std::byte* from) {
    if constexpr (kBytes == 16) {
      const uint4 all = __ldg(reinterpret_cast<const uint4*>(from));
      words_[0] = all.x;
      words_[1] = all.y;
      words_[2] = all.z;
      words_[3] = all.w;
    } else {
      const uint2 all = __ldg(reinterpret_cast<const uint2*>(from));
      words_[0] = all.x;
      words_[1] = all.y;
    }
  }

  // From anywhere. `left` values lie there, or none if it is negative, and the places beyond them read as
  // zero.
  CGX_DEVICE void load_singly(const std::byte* from, std::int64_t left) {
    using Element = std::conditional_t<kValueBytes == 4, unsigned, unsigned short>;
    const int count = left < 0 ? 0 : left < Length ? static_cast<int>(left) : Length;
    CGX_UNROLL
    for (int i = 0; i < Length; ++i) {
      const unsigned element = i < count ? __ldg(reinterpret_cast<const Element*>(from) + i) : 0;
      unsigned& word = words_[i * kValueBytes / 4];
      word = is_high_half(i) ? word | element << 16 : element;
    }
  }

  CGX_DEVICE float operator[](int i) const {
    const unsigned word = words_[i * kValueBytes / 4] >> (is_high_half(i) ? 16 : 0);
    if constexpr (Type == Dtype::kFloat16) return __half2float(__ushort_as_half(word));
    return __uint_as_float(Type == Dtype::kBFloat16 ? word << 16 : word);
  }

 private:
  static constexpr bool is_high_half(int i) { return kValueBytes == 2 && i % 2 == 1; }

  unsigned words_[kBytes / 4];
};

// Calls `visit` with the dtype as a constant.
template <typename Visit>
constexpr void with_dtype(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kFloat32) return visit(std::integral_constant<Dtype, Dtype::kFloat32>());
  if (dtype == Dtype::kFloat16) return visit(std::integral_constant<Dtype, Dtype::kFloat16>());
  visit(std::integral_constant<Dtype, Dtype::kBFloat16>());
}

}  // namespace cgx::codec::cuda
