#pragma once

// Describes a call twice: as a signature, which the ranks compare, and in words, which errors show.

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <string>
#include <string_view>
#include <vector>

#include "ops/collective/reduction.h"
#include "ops/control/agreement.h"

namespace cgx::group {

// Something on which the ranks must agree.
struct Argument {
  std::string text;
  std::uint64_t signature = 0;
};

// As in "float32", or "cuda float32".
Argument describe_type(const at::Tensor& tensor);

// As in "float32[1000]". The shape is left out, as it may differ between ranks.
Argument describe(const at::Tensor& tensor);
Argument describe(const std::vector<at::Tensor>& tensors);
Argument describe(const c10d::ReduceOp& op);

// As in "broadcast(float32[1000], src=0)".
control::Call describe_call(std::string_view name, const std::vector<Argument>& arguments = {});
control::Call describe_call(const at::Tensor& tensor, const collective::Reduction& reduction, bool over_mpi);

}  // namespace cgx::group
