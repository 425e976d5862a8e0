#pragma once

// Measures the error of the whole compressed all-reduce without making an exact one. Each rank digests a
// gradient into a few hundred numbers. A digest is linear, so the exact average of the ranks' digests is the
// digest of the exact result, and can be compared with ours. It has two parts:
//   - A sketch: sums with random signs, which keep squared norms to about 6 %.
//   - Samples: single values, which can be weighed by the optimizer's second moments.

#include <memory>
#include <span>

#include "strategy/gradients/layer.h"
#include "strategy/gradients/statistics.h"

namespace cgx::strategy {

// Each round samples other values. Takes the second moments out of the gradients' layers.
Finish probe_errors(std::span<const Gradient> gradients, std::int64_t round, const SideReduce& side_reduce,
                    std::shared_ptr<Statistics> statistics);

}  // namespace cgx::strategy
