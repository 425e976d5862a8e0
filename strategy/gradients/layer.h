#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>

#include "ops/group/operation.h"
#include "strategy/gradients/optimizers.h"

namespace cgx::strategy {

// A parameter whose gradient DDP reduces.
struct Layer {
  std::string name;
  at::Tensor parameter;
  collective::Parameter packing;
  std::size_t entry = 0;             // in the statistics
  at::Tensor second_moment{};        // the optimizer's, on its way to the error probe
  std::vector<std::string> names{};  // that the rules go by; none if it is exact whatever they say
  Optimizer optimizer{};
};

// A compressed layer's part of a bucket.
struct Gradient {
  Layer* layer;
  collective::Parameter* packing;  // in this bucket's all-reduce
  const at::Tensor* bucket;
  std::int64_t offset;

  at::Tensor values() const { return bucket->narrow(0, offset, layer->packing.numel); }
};

// Starts an exact all-reduce of a few numbers, which takes effect before the bucket's own starts.
using SideReduce = std::function<group::WorkPtr(const at::Tensor&, c10d::ReduceOp::RedOpType)>;

// What remains to be done to a bucket once it is reduced; may be empty. It runs on the future's thread and
// stream, so it refers to no Layer.
using Finish = std::function<void()>;

}  // namespace cgx::strategy
