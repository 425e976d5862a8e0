// GCC 12 takes the deliberately undefined operands in its own intrinsics for uninitialised variables.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include "ops/codec/vector/target.h"

CGX_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

namespace cgx::codec {
namespace {

constexpr int kLanes = 16;
constexpr int kRowVectors = 16;

}  // namespace
}  // namespace cgx::codec

#include "ops/codec/vector/primitives.h"

namespace cgx::codec {
namespace {

Floats multiply_add(Floats first, Floats second, Floats addend) {
  return _mm512_fmadd_ps(first, second, addend);
}

Floats minimum(Floats first, Floats second) {
  return _mm512_min_ps(first, second);
}

Floats maximum(Floats first, Floats second) {
  return _mm512_max_ps(first, second);
}

template <int Stride>
Floats exchange(Floats values) {
  if constexpr (Stride == 1) return _mm512_shuffle_ps(values, values, 0xb1);
  if constexpr (Stride == 2) return _mm512_shuffle_ps(values, values, 0x4e);
  return _mm512_shuffle_f32x4(values, values, Stride == 4 ? 0xb1 : 0x4e);
}

Floats flip_signs(Floats values, const std::uint8_t* signs, int vector) {
  __mmask16 mask = 0;
  std::memcpy(&mask, signs + 2 * vector, sizeof mask);
  return _mm512_mask_xor_ps(values, mask, values, _mm512_set1_ps(-0.0F));
}

Floats look_up(Floats table, Words indices) {
  return _mm512_permutexvar_ps(as<__m512i>(indices), table);
}

Words narrow(const Words (&words)[4]) {
  return as<Words>(_mm512_packus_epi16(_mm512_packus_epi32(as<__m512i>(words[0]), as<__m512i>(words[1])),
                                       _mm512_packus_epi32(as<__m512i>(words[2]), as<__m512i>(words[3]))));
}

Words narrow_signs(const Words (&words)[4]) {
  return as<Words>(_mm512_packs_epi16(_mm512_packs_epi32(as<__m512i>(words[0]), as<__m512i>(words[1])),
                                      _mm512_packs_epi32(as<__m512i>(words[2]), as<__m512i>(words[3]))));
}

Words untangle(Words bytes) {
  const Words order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return as<Words>(_mm512_permutexvar_epi32(as<__m512i>(order), as<__m512i>(bytes)));
}

Words join_pairs(Words bytes, int bits) {
  return as<Words>(
      _mm512_maddubs_epi16(_mm512_set1_epi16(static_cast<short>(1 | 256 << bits)), as<__m512i>(bytes)));
}

Words shuffle_bytes(Words bytes, Words indices) {
  return as<Words>(_mm512_shuffle_epi8(as<__m512i>(bytes), as<__m512i>(indices)));
}

Words load_in_every_part(const void* from) {
  return as<Words>(_mm512_broadcast_i32x4(load<__m128i>(from)));
}

void store_parts(Words bytes, int halfwords, std::byte* to) {
  alignas(64) static constexpr auto kOrders = [] {
    std::array<std::array<std::uint16_t, 32>, 9> orders{};
    for (int kept = 1; kept <= 8; ++kept) {
      for (int i = 0; i < 4 * kept; ++i) orders[kept][i] = i / kept * 8 + i % kept;
    }
    return orders;
  }();
  const __m512i joined = _mm512_permutexvar_epi16(load<__m512i>(&kOrders[halfwords]), as<__m512i>(bytes));
  if (halfwords <= 4) return store(_mm512_castsi512_si256(joined), to);
  store(joined, to);
}

Floats load_float16(const std::byte* from) {
  return _mm512_cvtph_ps(load<__m256i>(from));
}

void store_float16(Floats values, std::byte* to) {
  store(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT), to);
}

Words load_bytes(const std::uint8_t* from) {
  return as<Words>(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}

Words load_halfwords(const std::byte* from) {
  return as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}

void store_halfwords(Words words, std::byte* to) {
  store(_mm512_cvtepi32_epi16(as<__m512i>(words)), to);
}

}  // namespace
}  // namespace cgx::codec

#include "ops/codec/vector/steps.h"

CGX_END_TARGET

constinit const cgx::codec::Kernels cgx::codec::kAvx512Kernels = steps_named("avx512");
