#pragma once

// Refuses what a rank can tell is wrong with its own arguments. That happens before the call is announced, so
// the other ranks never learn of it, and the rank may try again. An inner backend would find the same faults
// only once the others were in the call, and the group would break.

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "ops/c10d/tensor_lists.h"

namespace cgx::adapter {

// Each check throws a ValueError that names the call.
class Arguments {
 public:
  explicit Arguments(std::string_view call) : call_(call) {}

  // They are dense and on one device, and those in `written` can take a result.
  void check_tensors(const Tensors& read, const Tensors& written) const;
  // `op` is defined for their dtypes.
  void check_op(const c10d::ReduceOp& op, const Tensors& tensors) const;
  // All that an all-reduce needs. It alone takes sparse tensors too.
  void check_all_reduce(const Tensors& tensors, const c10d::ReduceOp& op) const;

  // `what` is in the plural, as in "outputs".
  void check_count(const char* what, std::size_t count, std::size_t expected) const;
  void check_one_dtype(const Tensors& tensors) const;
  // They have the dtype and the shape of `model`.
  void check_like(const at::Tensor& model, const Tensors& tensors) const;
  // The list has `length` tensors like `model`.
  void check_list(const at::Tensor& model, const Tensors& list, std::size_t length) const;
  // The same on the CPU. NCCL asks only that the list's tensor number `own` has as many values as `model`.
  void check_uneven_list(const at::Tensor& model, const Tensors& list, std::size_t length, int own) const;
  // Each whole has as many values as `ranks` of its part.
  void check_wholes(const Tensors& wholes, const Tensors& parts, int ranks) const;

 private:
  void check_device(const Tensors& tensors, const at::Device& device) const;

  const std::string_view call_;
};

// Makes a call that writes to `outputs`. Outside inference mode, torch would refuse to copy the result into
// an inference tensor, and only after the ranks had exchanged it.
template <typename Call>
WorkPtr writing_to(const Tensors& outputs, Call call) {
  std::optional<c10::InferenceMode> mode;
  if (std::ranges::any_of(outputs, &at::Tensor::is_inference)) mode.emplace();
  return call();
}

}  // namespace cgx::adapter
