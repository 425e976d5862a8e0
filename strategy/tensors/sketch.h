#pragma once

// Sketches and samples of many tensors at once, in a few launches on a GPU. ops/codec/sketch.h says what they
// are. Both give a row of floats for each tensor, on `device`, and take its values in their order in memory.
// A tensor that is undefined, or has no plain values, gets zeros.

#include <ATen/core/Tensor.h>

#include <vector>

#include "ops/codec/sketch.h"

namespace cgx::strategy {

at::Tensor sketches_of(const std::vector<at::Tensor>& tensors, const at::Device& device);

// Each `shift` picks other values.
at::Tensor samples_of(const std::vector<at::Tensor>& tensors, std::uint64_t shift, const at::Device& device);

}  // namespace cgx::strategy
