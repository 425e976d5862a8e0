// The source of the AVX-512 kernels, for a processor that has only AVX2. An instruction that works within
// 16-byte parts is done by its AVX2 twin on each half, and the others lane by lane.

#include <immintrin.h>

#include "ops/codec/vector/target.h"

namespace {

template <typename To, typename From>
[[gnu::noinline]] To bits_as(const From& from) {
  return std::bit_cast<To>(from);
}

template <typename Half, typename Operation, typename Vector, typename... More>
[[gnu::noinline]] Vector by_halves(Operation operation, Vector first, More... more) {
  using Halves = std::array<Half, 2>;
  return bits_as<Vector>(Halves{operation(bits_as<Halves>(first)[0], bits_as<Halves>(more)[0]...),
                                operation(bits_as<Halves>(first)[1], bits_as<Halves>(more)[1]...)});
}

template <typename Vector, typename Lane, typename Rule>
[[gnu::noinline]] Vector by_lanes(Rule rule) {
  std::array<Lane, sizeof(Vector) / sizeof(Lane)> lanes{};
  for (unsigned lane = 0; lane < lanes.size(); ++lane) lanes[lane] = static_cast<Lane>(rule(lane));
  return bits_as<Vector>(lanes);
}

template <typename Lane, typename Vector>
Lane lane_of(const Vector& vector, unsigned lane) {
  return bits_as<std::array<Lane, sizeof(Vector) / sizeof(Lane)>>(
      vector)[lane % (sizeof(Vector) / sizeof(Lane))];
}

template <typename Lane, typename Vector>
Vector permute(__m512i order, Vector from) {
  return by_lanes<Vector, Lane>(
      [&](unsigned lane) { return lane_of<Lane>(from, lane_of<Lane>(order, lane)); });
}

// Of every four units of `Floats` floats, two come from `low` and two from `high`.
template <int Floats>
__m512 shuffle(__m512 low, __m512 high, int choices) {
  return by_lanes<__m512, float>([&](unsigned lane) {
    const unsigned unit = lane / Floats % 4;
    return (unit < 2 ? low : high)[lane + ((choices >> 2 * unit & 3) - unit) * Floats];
  });
}

}  // namespace

#define HALVES(Half, name, ...) by_halves<Half>([](auto... halves) { return name(halves...); }, __VA_ARGS__)
#define LANES(Vector, Lane, value) \
  by_lanes<Vector, Lane>([&]([[maybe_unused]] unsigned lane) { return value; })

#define _mm512_fmadd_ps(...) HALVES(__m256, _mm256_fmadd_ps, __VA_ARGS__)
#define _mm512_min_ps(...) HALVES(__m256, _mm256_min_ps, __VA_ARGS__)
#define _mm512_max_ps(...) HALVES(__m256, _mm256_max_ps, __VA_ARGS__)
#define _mm512_packus_epi16(...) HALVES(__m256i, _mm256_packus_epi16, __VA_ARGS__)
#define _mm512_packus_epi32(...) HALVES(__m256i, _mm256_packus_epi32, __VA_ARGS__)
#define _mm512_packs_epi16(...) HALVES(__m256i, _mm256_packs_epi16, __VA_ARGS__)
#define _mm512_packs_epi32(...) HALVES(__m256i, _mm256_packs_epi32, __VA_ARGS__)
#define _mm512_maddubs_epi16(...) HALVES(__m256i, _mm256_maddubs_epi16, __VA_ARGS__)
#define _mm512_shuffle_epi8(...) HALVES(__m256i, _mm256_shuffle_epi8, __VA_ARGS__)
#define _mm512_shuffle_ps shuffle<1>
#define _mm512_shuffle_f32x4 shuffle<4>
#define _mm512_permutexvar_ps permute<std::uint32_t>
#define _mm512_permutexvar_epi32 permute<std::uint32_t>
#define _mm512_permutexvar_epi16 permute<std::uint16_t>
#define _mm512_set1_ps(value) LANES(__m512, float, value)
#define _mm512_set1_epi16(value) LANES(__m512i, short, value)
#define _mm512_broadcast_i32x4(part) LANES(__m512i, int, lane_of<int>(part, lane))
#define _mm512_castsi512_si256(whole) LANES(__m256i, int, lane_of<int>(whole, lane))
#define _mm512_cvtepu8_epi32(from) LANES(__m512i, int, lane_of<std::uint8_t>(from, lane))
#define _mm512_cvtepu16_epi32(from) LANES(__m512i, int, lane_of<std::uint16_t>(from, lane))
#define _mm512_cvtepi32_epi16(from) LANES(__m256i, short, lane_of<int>(from, lane))
#define _mm512_cvtph_ps(from) LANES(__m512, float, _cvtsh_ss(lane_of<std::uint16_t>(from, lane)))
#define _mm512_maskz_cvtps_ph(mask, from, mode) \
  LANES(__m256i, short, ((mask) >> lane & 1) * _cvtss_sh((from)[lane], mode))
#define _mm512_mask_xor_ps(rest, mask, first, second)                               \
  LANES(__m512, int,                                                                \
        (mask) >> lane & 1 ? lane_of<int>(first, lane) ^ lane_of<int>(second, lane) \
                           : lane_of<int>(rest, lane))

#undef CGX_BEGIN_TARGET
#undef CGX_END_TARGET
#define CGX_BEGIN_TARGET(features)
#define CGX_END_TARGET
#include "ops/codec/vector/avx512.cpp"  // NOLINT(bugprone-suspicious-include)

// Those kernels hand the smallest blocks to this table.
const cgx::codec::Kernels cgx::codec::kAvx2Kernels = kScalarKernels;
