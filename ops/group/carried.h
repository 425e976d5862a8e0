#pragma once

// The values of a small all-reduce or broadcast on the CPU travel with its agreement, and are reduced on the
// way. See control::Agreement. Such a call is said to be carried.

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <cstddef>
#include <optional>

#include "ops/control/agreement.h"

namespace cgx::group {

// Turns a tensor into the bytes that are carried, and the reduced bytes into the result.
class CarriedValues {
 public:
  // Nothing if the tensor's kind or the op is left to an inner backend. That depends only on what the call's
  // signature covers.
  static std::optional<CarriedValues> of_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op);
  static std::optional<CarriedValues> of_broadcast(const at::Tensor& tensor, bool is_root);

  std::size_t bytes() const { return tensor_.numel() * c10::elementSize(type_); }
  control::Call::Fold fold() const { return fold_; }

  Blob read() const;
  void write(Blob values, int group_size) const;

 private:
  CarriedValues(at::Tensor tensor, at::ScalarType type, control::Call::Fold fold)
      : tensor_(std::move(tensor)), type_(type), fold_(fold) {}

  bool is_stored_as_carried() const;
  at::Tensor view_of(Blob& values) const;

  at::Tensor tensor_;
  at::ScalarType type_;  // in which the values travel
  control::Call::Fold fold_;
  bool averages_ = false;
  bool is_input_ = true;
  bool is_output_ = true;
};

}  // namespace cgx::group
