#pragma once

// A codec spreads its error over a block, so an embedding's row that no rank used would get noise from the
// rows beside it, and Adam would turn that into full-size updates. A block of zeros stays zero by itself.
// Where rows do not fill whole blocks, the ranks also exchange one flag for each row, and clear the unused
// ones afterwards.

#include <span>

#include "strategy/layer.h"

namespace cgx::strategy {

// The value for Layer::row_width of a parameter whose rows are looked up.
std::int64_t protected_row_width(const at::Tensor& table, const codec::Settings& settings);

Finish keep_zero_rows(std::span<const Gradient> gradients, const SideReduce& side_reduce);

}  // namespace cgx::strategy
