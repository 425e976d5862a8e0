#pragma once

#include "ops/codec/half.h"

struct __nv_bfloat16 {
  std::uint16_t bits;
};

inline std::uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) {
  return value.bits;
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  return {cgx::codec::to_bfloat16(value)};
}
