#pragma once

// Conversions between float32 and the 16-bit dtypes, rounding to nearest even as the hardware does.

#include <bit>
#include <cmath>
#include <cstdint>

#include "ops/codec/format.h"

namespace cgx::codec {

CGX_PORTABLE float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

CGX_PORTABLE std::uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

CGX_PORTABLE float from_float16(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t rest = bits & 0x7fffU;
  if (rest >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | (rest << 13));
  const float magnitude =
      rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F : std::bit_cast<float>((rest << 13) + (112U << 23));
  return sign != 0 ? -magnitude : magnitude;
}

CGX_PORTABLE std::uint16_t to_float16(float value) {
  if (std::isnan(value)) return 0x7e00;
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520) return static_cast<std::uint16_t>(sign | 0x7c00);
  if (magnitude < 0x1p-14F) {
    // Beside 0.5, a float32's last place is a subnormal float16's, so the addition does the rounding.
    return static_cast<std::uint16_t>(sign | (std::bit_cast<std::uint32_t>(magnitude + 0.5F) & 0x7ff));
  }
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude) - (112U << 23);
  return static_cast<std::uint16_t>(sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13));
}

CGX_PORTABLE float load_value(const std::byte* from, Dtype dtype, std::int64_t index) {
  if (dtype == Dtype::kFloat32) return reinterpret_cast<const float*>(from)[index];
  const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(from)[index];
  return dtype == Dtype::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
}

CGX_PORTABLE void store_value(float value, Dtype dtype, std::int64_t index, std::byte* to) {
  if (dtype == Dtype::kFloat32) {
    reinterpret_cast<float*>(to)[index] = value;
  } else {
    reinterpret_cast<std::uint16_t*>(to)[index] =
        dtype == Dtype::kFloat16 ? to_float16(value) : to_bfloat16(value);
  }
}

}  // namespace cgx::codec
