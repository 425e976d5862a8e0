#include "ops/c10d/arguments.h"

#include <ATen/MemoryOverlap.h>

#include "ops/group/description.h"
#include "ops/group/gpu/kernel.h"

namespace cgx::adapter {

using group::describe;
using group::describe_shape;
using group::describe_type;

void Arguments::check_device(const Tensors& tensors, const at::Device& device) const {
  TORCH_CHECK_VALUE(device.is_cpu() || group::is_gpu(device.type()), "cgx takes CPU and CUDA tensors, but ",
                    call_, " has one on ", device);
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.device() == device, call_, " has a tensor on ", tensor.device(),
                      " beside one on ", device, ". Move them to one device");
  }
}

void Arguments::check_tensors(const Tensors& read, const Tensors& written) const {
  const Tensors all = joined({read, written});
  TORCH_CHECK_VALUE(!all.empty(), call_, " needs at least one tensor");
  check_device(all, all[0].device());
  for (const at::Tensor& tensor : all) {
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, call_, " needs dense tensors, got one of layout ",
                      tensor.layout(), ". Call .to_dense() on it");
  }
  for (const at::Tensor& tensor : written) {
    TORCH_CHECK_VALUE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, call_,
                      " cannot write to a tensor whose values share memory, as after expand(). Clone it");
    TORCH_CHECK_VALUE(!tensor.is_conj(), call_,
                      " cannot write to a conjugate view. Call .resolve_conj() on it");
  }
}

void Arguments::check_op(const c10d::ReduceOp& op, const Tensors& tensors) const {
  using Op = c10d::ReduceOp;
  const Op::RedOpType type = op.op_;
  TORCH_CHECK_VALUE(type <= Op::PREMUL_SUM, call_, " got an unknown ReduceOp, number ", int{type});
  const bool sums = type == Op::SUM || type == Op::AVG || type == Op::PREMUL_SUM;
  const bool is_bitwise = type == Op::BAND || type == Op::BOR || type == Op::BXOR;
  const bool needs_sign = type == Op::MIN || type == Op::MAX || type == Op::AVG;
  for (const at::Tensor& tensor : tensors) {
    const auto refuse_if = [&](bool is_wrong, const char* fix) {
      TORCH_CHECK_VALUE(!is_wrong, call_, " has no ", describe(op).text, " for ", describe_type(tensor).text,
                        ". ", fix);
    };
    refuse_if(!sums && (tensor.is_complex() || tensor.is_sparse()), "It can only sum or average such values");
    refuse_if(is_bitwise && tensor.is_floating_point(), "Bitwise ops need integers");
    refuse_if(needs_sign && tensor.scalar_type() == at::kUInt64, "Convert the tensor to int64");
  }
}

void Arguments::check_all_reduce(const Tensors& tensors, const c10d::ReduceOp& op) const {
  if (!tensors.empty() && tensors[0].is_sparse()) {
    check_device(tensors, tensors[0].device());
  } else {
    check_tensors({}, tensors);
  }
  check_like(tensors[0], tensors);
  check_op(op, tensors);
}

void Arguments::check_count(const char* what, std::size_t count, std::size_t expected) const {
  TORCH_CHECK_VALUE(count == expected, call_, " got ", count, " ", what, ", but needs ", expected);
}

void Arguments::check_one_dtype(const Tensors& tensors) const {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.dtype() == tensors[0].dtype(), call_, " needs one dtype, got ",
                      describe_type(tensors[0]).text, " and ", describe_type(tensor).text);
  }
}

void Arguments::check_like(const at::Tensor& model, const Tensors& tensors) const {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.sizes() == model.sizes() && tensor.options().type_equal(model.options()), call_,
                      " needs tensors of one dtype and shape, got ", describe_shape(model).text, " and ",
                      describe_shape(tensor).text);
  }
}

void Arguments::check_list(const at::Tensor& model, const Tensors& list, std::size_t length) const {
  check_count("tensors in its list", list.size(), length);
  check_like(model, list);
}

void Arguments::check_uneven_list(const at::Tensor& model, const Tensors& list, std::size_t length,
                                  int own) const {
  if (model.is_cpu()) return check_list(model, list, length);
  check_count("tensors in its list", list.size(), length);
  check_one_dtype(joined({{model}, list}));
  check_count("values in this rank's place in its list", list[own].numel(), model.numel());
}

void Arguments::check_wholes(const Tensors& wholes, const Tensors& parts, int ranks) const {
  TORCH_CHECK_VALUE(wholes.size() == parts.size(), call_, " needs as many outputs as inputs");
  for (std::size_t i = 0; i < parts.size(); ++i) {
    TORCH_CHECK_VALUE(wholes[i].dtype() == parts[i].dtype() && wholes[i].numel() == parts[i].numel() * ranks,
                      call_, " on ", ranks, " ranks needs a tensor of ", ranks, " times ",
                      describe(parts[i]).text, ", got ", describe(wholes[i]).text);
  }
}

}  // namespace cgx::adapter
