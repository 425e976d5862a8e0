#include "ops/group/description.h"

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "ops/codec/combine.h"

namespace cgx::group {
namespace {

constexpr std::size_t kMostDescribed = 4;

thread_local const Purpose* current_purpose = nullptr;

template <typename... Fields>
std::uint64_t signature_of(std::uint64_t signature, Fields... fields) {
  ((signature = codec::mix(signature, static_cast<std::uint64_t>(fields))), ...);
  return signature;
}

Argument listed(const std::vector<Argument>& arguments, std::size_t most) {
  Argument list;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (i < most) list.text += (i > 0 ? ", " : "") + arguments[i].text;
    list.signature = signature_of(list.signature, arguments[i].signature);
  }
  if (arguments.size() > most) {
    list.text += " and " + std::to_string(arguments.size() - most) + " more with checksum " +
                 std::to_string(list.signature >> 32);
  }
  return list;
}

}  // namespace

Purpose::Purpose(std::string text, std::string_view kind)
    : text_(std::move(text)), kind_(kind.empty() ? 0 : hash_of(kind)), outer_(current_purpose) {
  current_purpose = this;
}

Purpose::~Purpose() {
  current_purpose = outer_;
}

void Purpose::add_to(control::Call& call) {
  if (current_purpose == nullptr) return;
  call.text += " for " + current_purpose->text_;
  if (current_purpose->kind_ != 0) call.signature = signature_of(call.signature, current_purpose->kind_);
}

Argument describe_type(const at::Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  return {(tensor.is_cpu() ? "" : c10::DeviceTypeName(device, true) + " ") +
              (tensor.is_sparse() ? "sparse " : "") +
              std::string(c10::getDtypeNames(tensor.scalar_type()).first),
          signature_of(0, device, tensor.is_sparse(), tensor.scalar_type())};
}

Argument describe(const at::Tensor& tensor) {
  const Argument type = describe_type(tensor);
  return {type.text + "[" + std::to_string(tensor.numel()) + "]",
          signature_of(type.signature, tensor.numel())};
}

Argument describe(const std::vector<at::Tensor>& tensors) {
  if (tensors.size() == 1) return describe(tensors[0]);
  return listed(c10::fmap(tensors, [](const at::Tensor& tensor) { return describe(tensor); }),
                kMostDescribed);
}

Argument describe_shape(const at::Tensor& tensor) {
  Argument shape = describe_type(tensor);
  std::string sizes;
  for (const std::int64_t size : tensor.sizes()) {
    sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
    if (size != 1 && tensor.numel() > 0) shape.signature = signature_of(shape.signature, size);
  }
  return {shape.text + "[" + sizes + "]", signature_of(shape.signature, tensor.numel())};
}

Argument describe_shapes(const std::vector<at::Tensor>& tensors) {
  return listed(c10::fmap(tensors, describe_shape), kMostDescribed);
}

Argument describe(const c10d::ReduceOp& op) {
  static constexpr std::array kNames = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                        "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  return {op.op_ < kNames.size() ? kNames[op.op_] : "op " + std::to_string(op.op_), op.op_};
}

control::Call describe_call(std::string_view name, const std::vector<Argument>& arguments) {
  const Argument list = listed(arguments, arguments.size());
  control::Call call{.text = std::string(name) + "(" + list.text + ")",
                     .signature = signature_of(hash_of(name), list.signature)};
  Purpose::add_to(call);
  return call;
}

control::Call describe_call(const at::Tensor& tensor, const collective::Reduction& reduction, bool over_mpi) {
  const c10d::ReduceOp op = reduction.divisor == 1 ? c10d::ReduceOp::SUM : c10d::ReduceOp::AVG;
  std::vector<Argument> arguments = {describe(op), describe(tensor)};
  std::uint64_t fingerprint = reduction.seed;
  for (const auto& [numel, settings, key, scales] : reduction.parameters) {
    const std::uint64_t signature = signature_of(0, settings.codec, settings.bits, settings.block_size);
    fingerprint = signature_of(fingerprint, numel, signature, key, scales.columns);
    if (settings.exact() || std::ranges::count(arguments, signature, &Argument::signature) > 0) continue;
    arguments.push_back({codec::describe(settings), signature});
  }
  if (over_mpi) arguments.push_back({"over MPI"});
  control::Call call = describe_call("all_reduce", arguments);
  call.fingerprint = fingerprint;
  return call;
}

}  // namespace cgx::group
