#pragma once

// The words in which ranks compare their calls, and in which errors show them.

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <string>
#include <vector>

#include "ops/collective/reduction.h"
#include "ops/control/agreement.h"

namespace cgx::group {

// As in "float32", or "cuda float32".
std::string describe_type(const at::Tensor& tensor);

// As in "float32[1000]". The shape is left out, as it may differ between ranks.
std::string describe(const at::Tensor& tensor);
std::string describe(const std::vector<at::Tensor>& tensors);

std::string describe(const c10d::ReduceOp& op);

control::Call describe(const at::Tensor& tensor, const collective::Reduction& reduction, bool over_mpi);

}  // namespace cgx::group
