#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <optional>
#include <utility>
#include <vector>

#include "ops/c10d/versions.h"

namespace cgx::group {

using Tensors = std::vector<at::Tensor>;

// Gives an inner backend the tensors of one collective in a form that it handles correctly, and afterwards
// puts the results where the user wants them. Gloo and NCCL need contiguous tensors of the same few dtypes,
// and do not average integers as torch does; Gloo needs them on the CPU. Most tensors pass through untouched.
class Staging {
 public:
  // `op` is absent for a collective that only moves values.
  static Staging for_gloo(const std::optional<c10d::ReduceOp>& op, int group_size) {
    return {true, op, group_size, false};
  }
  // `tensors` are the collective's. Conversions and the collective itself all go on the current stream.
  static Staging for_nccl(const std::optional<c10d::ReduceOp>& op, int group_size, const Tensors& tensors);

  at::Tensor input(const at::Tensor& tensor) const;
  at::Tensor output(const at::Tensor& tensor) { return remember(tensor, convert(plain_view(tensor))); }
  at::Tensor in_place(const at::Tensor& tensor) { return remember(tensor, input(tensor)); }

  // The same for a list of tensors, or of such lists.
  template <typename Item>
  std::vector<Item> input(const std::vector<Item>& items) const {
    return c10::fmap(items, [this](const Item& item) { return input(item); });
  }
  template <typename Item>
  std::vector<Item> output(const std::vector<Item>& items) {
    return c10::fmap(items, [this](const Item& item) { return output(item); });
  }
  Tensors in_place(const Tensors& tensors) {
    return c10::fmap(tensors, [this](const at::Tensor& tensor) { return in_place(tensor); });
  }

  // The user's options, as the inner backend should get them.
  template <typename Options>
  Options options(Options options) const {
    options.timeout = c10d::kUnsetTimeout;  // the monitor keeps the time, and can say who is late
    versions::set_async(options, for_gloo_);
    if constexpr (requires { options.reduceOp; }) options.reduceOp = inner_op();
    return options;
  }

  bool is_for_gloo() const { return for_gloo_; }

  // Once the inner backend's work is complete.
  void finish();

 private:
  Staging(bool for_gloo, std::optional<c10d::ReduceOp> op, int group_size, bool inner_averages)
      : for_gloo_(for_gloo), op_(std::move(op)), group_size_(group_size), inner_averages_(inner_averages) {}

  bool is(c10d::ReduceOp::RedOpType type) const { return op_ && op_->op_ == type; }
  c10d::ReduceOp inner_op() const;
  at::Tensor plain_view(const at::Tensor& tensor) const;
  at::Tensor convert(const at::Tensor& view) const;
  at::Tensor remember(const at::Tensor& tensor, at::Tensor staged);

  bool for_gloo_;
  std::optional<c10d::ReduceOp> op_;
  int group_size_;
  bool inner_averages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> results_;  // the user's tensor, and the staged one
};

}  // namespace cgx::group
