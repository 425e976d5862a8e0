#include <arm_neon.h>

#include "ops/codec/vector/target.h"

namespace cgx::codec {
namespace {

constexpr int kLanes = 4;
constexpr int kRowVectors = 16;

}  // namespace
}  // namespace cgx::codec

#include "ops/codec/vector/primitives.h"

namespace cgx::codec {
namespace {

Floats multiply_add(Floats first, Floats second, Floats addend) {
  return vfmaq_f32(addend, first, second);
}

Floats minimum(Floats first, Floats second) {
  return vminq_f32(first, second);
}

Floats maximum(Floats first, Floats second) {
  return vmaxq_f32(first, second);
}

template <int Stride>
Floats exchange(Floats values) {
  return Stride == 1 ? vrev64q_f32(values) : vextq_f32(values, values, 2);
}

Floats flip_signs(Floats values, const std::uint8_t* signs, int vector) {
  const int row = (signs[vector / 2] >> (vector % 2 * kLanes)) & 15;
  return as<Floats>(as<Words>(values) ^ load<Words>(kSignMasks<kLanes>[row].data()));
}

Floats look_up(Floats table, Words indices) {
  return as<Floats>(shuffle_bytes(as<Words>(table), (indices & 3) * 0x04040404 + 0x03020100));
}

Words narrow(const Words (&words)[4]) {
  const uint16x8_t low = vuzp1q_u16(as<uint16x8_t>(words[0]), as<uint16x8_t>(words[1]));
  const uint16x8_t high = vuzp1q_u16(as<uint16x8_t>(words[2]), as<uint16x8_t>(words[3]));
  return as<Words>(vuzp1q_u8(as<uint8x16_t>(low), as<uint8x16_t>(high)));
}

Words narrow_signs(const Words (&words)[4]) {
  const uint16x8_t low = vuzp2q_u16(as<uint16x8_t>(words[0]), as<uint16x8_t>(words[1]));
  const uint16x8_t high = vuzp2q_u16(as<uint16x8_t>(words[2]), as<uint16x8_t>(words[3]));
  return as<Words>(vuzp2q_u8(as<uint8x16_t>(low), as<uint8x16_t>(high)));
}

Words untangle(Words bytes) {
  return bytes;
}

Words join_pairs(Words bytes, int bits) {
  const auto pairs = as<uint16x8_t>(bytes);
  return as<Words>(vmlaq_n_u16(pairs & 0xff, pairs >> 8, 1 << bits));
}

Words shuffle_bytes(Words bytes, Words indices) {
  return as<Words>(vqtbl1q_u8(as<uint8x16_t>(bytes), as<uint8x16_t>(indices)));
}

Words load_in_every_part(const void* from) {
  return load<Words>(from);
}

void store_parts(Words bytes, int /*halfwords*/, std::byte* to) {
  store(bytes, to);
}

Floats load_float16(const std::byte* from) {
  return vcvt_f32_f16(load<float16x4_t>(from));
}

void store_float16(Floats values, std::byte* to) {
  store(vcvt_f16_f32(values), to);
}

Words load_bytes(const std::uint8_t* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(from)))));
}

Words load_halfwords(const std::byte* from) {
  return vmovl_u16(load<uint16x4_t>(from));
}

void store_halfwords(Words words, std::byte* to) {
  store(vmovn_u32(words), to);
}

}  // namespace
}  // namespace cgx::codec

#include "ops/codec/vector/steps.h"

constinit const cgx::codec::Kernels cgx::codec::kNeonKernels = steps_named("neon");
