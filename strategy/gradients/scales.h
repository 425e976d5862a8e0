#pragma once

// Gives each compressed gradient the scales of its rows and columns. ops/codec/scales.h says what they are
// for. They are measured anew in every round, so they need neither an optimizer nor any state.

#include <span>

#include "strategy/gradients/layer.h"

namespace cgx::strategy {

// The rows and columns that a parameter's values form as they lie in a bucket, without codes. Every dimension
// falls wholly to one or the other, so each slice along any of them is a set of rows or of columns. A
// parameter of one dimension has none.
codec::Scales matrix_shape_of(const at::Tensor& parameter);

// Measures this rank's scales, and starts the exchange after which all ranks hold the largest. The gradients'
// packing then points at those, for an all-reduce that is called next.
Finish share_scales(std::span<const Gradient> gradients, const SideReduce& side_reduce);

}  // namespace cgx::strategy
