#pragma once

#include "ops/codec/half.h"

struct __half {
  std::uint16_t bits;
};

inline __half __ushort_as_half(std::uint16_t bits) {
  return {bits};
}

inline std::uint16_t __half_as_ushort(__half value) {
  return value.bits;
}

inline float __half2float(__half value) {
  return cgx::codec::from_float16(value.bits);
}

inline __half __float2half_rn(float value) {
  return {cgx::codec::to_float16(value)};
}
