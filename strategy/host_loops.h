#pragma once

// Passes over gradients in host memory. Torch's operators would take several for each of these.

#include <cstdint>

#include "ops/codec/scaling.h"

namespace cgx::strategy {

void scale_by_moments(const codec::Scaling& job);

// Sets each row's flag to whether it holds anything but zeros.
void flag_used_rows(const float* values, std::int64_t rows, std::int64_t width, std::uint8_t* used);

void clear_unused_rows(float* values, std::int64_t rows, std::int64_t width, const std::uint8_t* used);

}  // namespace cgx::strategy
