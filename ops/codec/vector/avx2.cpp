#include <immintrin.h>

#include "ops/codec/vector/target.h"

CGX_BEGIN_TARGET("avx2,fma,f16c")

namespace cgx::codec {
namespace {

constexpr int kLanes = 8;
constexpr int kRowVectors = 8;

}  // namespace
}  // namespace cgx::codec

#include "ops/codec/vector/primitives.h"

namespace cgx::codec {
namespace {

Floats multiply_add(Floats first, Floats second, Floats addend) {
  return _mm256_fmadd_ps(first, second, addend);
}

Floats minimum(Floats first, Floats second) {
  return _mm256_min_ps(first, second);
}

Floats maximum(Floats first, Floats second) {
  return _mm256_max_ps(first, second);
}

template <int Stride>
Floats exchange(Floats values) {
  if constexpr (Stride == 4) return _mm256_permute2f128_ps(values, values, 1);
  return as<Floats>(_mm256_shuffle_epi32(as<__m256i>(values), Stride == 1 ? 0xb1 : 0x4e));
}

Floats flip_signs(Floats values, const std::uint8_t* signs, int vector) {
  return as<Floats>(as<Words>(values) ^ load<Words>(kSignMasks<kLanes>[signs[vector]].data()));
}

Floats look_up(Floats table, Words indices) {
  return _mm256_permutevar8x32_ps(table, as<__m256i>(indices));
}

Words narrow(const Words (&words)[4]) {
  return as<Words>(_mm256_packus_epi16(_mm256_packus_epi32(as<__m256i>(words[0]), as<__m256i>(words[1])),
                                       _mm256_packus_epi32(as<__m256i>(words[2]), as<__m256i>(words[3]))));
}

Words narrow_signs(const Words (&words)[4]) {
  return as<Words>(_mm256_packs_epi16(_mm256_packs_epi32(as<__m256i>(words[0]), as<__m256i>(words[1])),
                                      _mm256_packs_epi32(as<__m256i>(words[2]), as<__m256i>(words[3]))));
}

Words untangle(Words bytes) {
  return as<Words>(
      _mm256_permutevar8x32_epi32(as<__m256i>(bytes), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

Words join_pairs(Words bytes, int bits) {
  return as<Words>(
      _mm256_maddubs_epi16(_mm256_set1_epi16(static_cast<short>(1 | 256 << bits)), as<__m256i>(bytes)));
}

Words shuffle_bytes(Words bytes, Words indices) {
  return as<Words>(_mm256_shuffle_epi8(as<__m256i>(bytes), as<__m256i>(indices)));
}

Words load_in_every_part(const void* from) {
  return as<Words>(_mm256_broadcastsi128_si256(load<__m128i>(from)));
}

void store_parts(Words bytes, int halfwords, std::byte* to) {
  store(_mm256_castsi256_si128(as<__m256i>(bytes)), to);
  store(_mm256_extracti128_si256(as<__m256i>(bytes), 1), to + 2 * halfwords);
}

Floats load_float16(const std::byte* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}

void store_float16(Floats values, std::byte* to) {
  store(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to);
}

Words load_bytes(const std::uint8_t* from) {
  return as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}

Words load_halfwords(const std::byte* from) {
  return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

void store_halfwords(Words words, std::byte* to) {
  const auto both = as<__m256i>(words);
  store(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)), to);
}

}  // namespace
}  // namespace cgx::codec

#include "ops/codec/vector/steps.h"

CGX_END_TARGET

constinit const cgx::codec::Kernels cgx::codec::kAvx2Kernels = steps_named("avx2");
