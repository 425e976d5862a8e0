#pragma once

// The table of steps, for the instruction set whose file includes this one. See target.h.

#include "ops/codec/vector/hadamard.h"
#include "ops/codec/vector/minmax.h"
#include "ops/codec/vector/plain.h"
#include "ops/codec/vector/scales.h"
#include "ops/codec/vector/sketch.h"

namespace cgx::codec {
namespace {

constexpr Kernels steps_named(std::string_view name) {
  return {name,        read,          write,         divide,  sum_plain, encode_hadamard<>, decode_hadamard<>,
          widen_range, encode_minmax, decode_minmax, sum_row, add_row,   rescale_part,      add_signed};
}

}  // namespace
}  // namespace cgx::codec
