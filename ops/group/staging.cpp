#include "ops/group/staging.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace cgx::group {
namespace {

using c10d::ReduceOp;

bool backends_compute_in(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16 ||
         type == at::kChar || type == at::kByte || type == at::kInt || type == at::kLong;
}

// A dtype of the same size, to move the bits in.
at::ScalarType carrier_of(at::ScalarType type) {
  const std::size_t size = c10::elementSize(type);
  return size == 1 ? at::kByte : size == 2 ? at::kHalf : size == 4 ? at::kInt : at::kLong;
}

}  // namespace

// NCCL's own average saves a pass, and does not overflow in half precision.
Staging Staging::for_nccl(const std::optional<ReduceOp>& op, int group_size, const Tensors& tensors) {
  const bool averages =
      op && op->op_ == ReduceOp::AVG && group_size > 1 &&
      std::ranges::all_of(tensors, [](const at::Tensor& each) { return each.is_floating_point(); });
  return {false, op, group_size, averages};
}

ReduceOp Staging::inner_op() const {
  if (inner_averages_) return ReduceOp::AVG;
  return is(ReduceOp::AVG) || is(ReduceOp::PREMUL_SUM) ? ReduceOp(ReduceOp::SUM) : op_.value_or(ReduceOp());
}

// The same memory, in a dtype that is neither complex nor, if values only move, unknown to the backend.
at::Tensor Staging::plain_view(const at::Tensor& tensor) const {
  if (tensor.is_sparse()) return tensor;
  if (tensor.is_complex()) {
    TORCH_CHECK_VALUE(inner_op().op_ == ReduceOp::SUM, "cgx can only sum or average ", tensor.dtype(),
                      " values");
    return at::view_as_real(tensor);
  }
  return op_ || backends_compute_in(tensor.scalar_type()) ? tensor
                                                          : tensor.view(carrier_of(tensor.scalar_type()));
}

at::Tensor Staging::convert(const at::Tensor& view) const {
  if (view.is_sparse()) return view.cpu();
  at::ScalarType type = view.scalar_type();
  TORCH_CHECK_VALUE(type != at::kUInt64 || !(is(ReduceOp::MIN) || is(ReduceOp::MAX) || is(ReduceOp::AVG)),
                    "cgx has no MIN, MAX or AVG for uint64; convert the tensor to int64");
  if (view.is_floating_point()) {
    if (!backends_compute_in(type)) type = at::kFloat;
  } else if (is(ReduceOp::AVG) || !backends_compute_in(type)) {
    type = at::kLong;
  }
  return view.resolve_neg().to(for_gloo_ ? at::Device(at::kCPU) : view.device(), type).contiguous();
}

at::Tensor Staging::input(const at::Tensor& tensor) const {
  at::Tensor staged = convert(plain_view(tensor.resolve_conj()));
  if (!is(ReduceOp::PREMUL_SUM)) return staged;
  const auto& factor =
      static_cast<const c10d::NCCLPreMulSumSupplement&>(*op_.value_or(ReduceOp()).supplement_);
  return staged *
         (factor.tensor_factor.defined() ? factor.tensor_factor.item<double>() : factor.double_factor);
}

at::Tensor Staging::remember(const at::Tensor& tensor, at::Tensor staged) {
  results_.emplace_back(plain_view(tensor), staged);
  return staged;
}

void Staging::finish() {
  for (auto& [result, staged] : std::exchange(results_, {})) {
    const bool divides = is(ReduceOp::AVG) && !inner_averages_;
    if (divides && staged.is_floating_point()) staged.div_(group_size_);
    if (divides && !staged.is_floating_point()) staged.div_(group_size_, "trunc");
    const bool same = staged.is_sparse() ? staged.is_same(result) : staged.data_ptr() == result.data_ptr();
    if (!same) result.copy_(staged);
  }
}

}  // namespace cgx::group
