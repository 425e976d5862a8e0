#pragma once

// Measures the error of the whole compressed all-reduce without making an exact one. A gradient is folded,
// with random signs, into a few hundred numbers. Such a sketch is linear and keeps squared norms to about 6
// %, so the exact average of the ranks' sketches is the sketch of the exact result, and can be compared with
// ours.

#include <memory>
#include <span>

#include "strategy/layer.h"
#include "strategy/statistics.h"

namespace cgx::strategy {

// Enough signs for a gradient of `numel` values, on the host.
at::Tensor sketch_signs(std::int64_t numel);

// `signs` is on the gradients' device.
Finish probe_errors(std::span<const Gradient> gradients, const at::Tensor& signs,
                    const SideReduce& side_reduce, std::shared_ptr<Statistics> statistics);

}  // namespace cgx::strategy
