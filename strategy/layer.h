#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>

#include "ops/group/operation.h"

namespace cgx::strategy {

// A parameter whose gradient DDP reduces.
struct Layer {
  std::string name;
  at::Tensor parameter;
  collective::Parameter packing;
  std::size_t entry = 0;       // in the statistics
  std::int64_t row_width = 0;  // 0 unless unused rows need protecting
  at::Tensor second_moment{};  // flat; undefined unless the gradient is preconditioned
};

// A compressed layer's part of a bucket.
struct Gradient {
  const Layer* layer;
  const at::Tensor* bucket;
  std::int64_t offset;

  at::Tensor values() const { return bucket->narrow(0, offset, layer->packing.numel); }
};

// Starts an exact all-reduce of a few numbers, which is complete by the time that the bucket's own is.
using SideReduce = std::function<group::WorkPtr(const at::Tensor&, c10d::ReduceOp::RedOpType)>;

// What remains to be done to a bucket once it is reduced; may be empty. It runs on the future's thread and
// stream, so it refers to no Layer.
using Finish = std::function<void()>;

inline bool has_host_loops(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat;
}

}  // namespace cgx::strategy
