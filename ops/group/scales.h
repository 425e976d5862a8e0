#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "ops/codec/scales.h"

namespace cgx::group {

// Writes the scales of matrices that lie in `values`, with its device's kernels and on the current stream.
void measure_scales(std::span<const codec::Matrix> matrices, const at::Tensor& values);

}  // namespace cgx::group
