#pragma once

// What an instruction set supplies, besides two constants that it defines first: kLanes, the floats in a
// vector, and kRowVectors, the vectors that the transform holds in registers at once. A part is 16 bytes of a
// vector. Plain arithmetic comes from the compiler's vector extension.

namespace cgx::codec {
namespace {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

// Rounds once.
inline Floats multiply_add(Floats first, Floats second, Floats addend);
// With zeros of both signs, or a NaN as the first, these may return either argument. A NaN as the second
// passes.
inline Floats minimum(Floats first, Floats second);
inline Floats maximum(Floats first, Floats second);

// Lane i takes lane i ^ Stride.
template <int Stride>
Floats exchange(Floats values);
// Negates lane i if bit vector * kLanes + i of `signs` is set.
inline Floats flip_signs(Floats values, const std::uint8_t* signs, int vector);
// Lane i takes table[indices[i] % kLanes].
inline Floats look_up(Floats table, Words indices);

// These two make a byte of each word of four vectors, in an order that `untangle` puts right: a word below
// 256 itself, or any byte with the word's sign.
inline Words narrow(const Words (&words)[4]);
inline Words narrow_signs(const Words (&words)[4]);
inline Words untangle(Words bytes);
// Makes each pair of bytes, both below 2^bits, into one number of 2 * `bits` bits. Not for 8 bits.
inline Words join_pairs(Words bytes, int bits);
// Byte i takes byte indices[i] of the same part.
inline Words shuffle_bytes(Words bytes, Words indices);
inline Words load_in_every_part(const void* from);
// Stores the first 2 * `halfwords` bytes of each part end to end, and may overwrite up to a vector's size in
// all.
inline void store_parts(Words bytes, int halfwords, std::byte* to);

inline Floats load_float16(const std::byte* from);
inline void store_float16(Floats values, std::byte* to);
inline Words load_bytes(const std::uint8_t* from);
inline Words load_halfwords(const std::byte* from);
inline void store_halfwords(Words words, std::byte* to);

// The rest is common to all instruction sets.

template <typename To, typename From>
To as(From vector) {
  return reinterpret_cast<To>(vector);
}

template <typename Vector = Floats>
Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
void store(Vector vector, void* to) {
  std::memcpy(to, &vector, sizeof vector);
}

inline Floats splat(float value) {
  return value - Floats{};
}

inline Floats magnitude_of(Floats values) {
  return as<Floats>(as<Words>(values) & 0x7fffffff);
}

// These two are for numbers from 0 to 2^31.
inline Words truncate(Floats values) {
  return as<Words>(__builtin_convertvector(values, Ints));
}

inline Floats to_floats(Words words) {
  return __builtin_convertvector(as<Ints>(words), Floats);
}

inline Floats clamp(Floats values, float limit) {
  return minimum(maximum(values, splat(-limit)), splat(limit));
}

inline Floats plus(Floats first, Floats second) {
  return first + second;
}

// Joins the upper half of the lanes to the lower half until one is left.
template <Floats (*Join)(Floats, Floats), int Stride = kLanes / 2>
float fold_lanes(Floats values) {
  if constexpr (Stride == 0) {
    return values[0];
  } else {
    return fold_lanes<Join, Stride / 2>(Join(values, exchange<Stride>(values)));
  }
}

inline constexpr int kLineFloats = 16;

// Asks for the cache line at an address that need not be valid. A function that only prefetches must be
// inlined by force: GCC takes it to have no effect, and deletes the calls.
[[gnu::always_inline]] inline void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*rw=*/0, /*locality=*/2);
}

// Asks for what lies a chunk beyond a place in a stream.
[[gnu::always_inline]] inline void prefetch_beyond(const void* place) {
  prefetch(reinterpret_cast<std::uintptr_t>(place) + kChunk * sizeof(float));
}

}  // namespace
}  // namespace cgx::codec
