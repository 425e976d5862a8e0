#include "ops/group/description.h"

#include <algorithm>
#include <array>

#include "ops/codec/combine.h"

namespace cgx::group {
namespace {

constexpr std::size_t kMostDescribed = 4;

}  // namespace

std::string describe_type(const at::Tensor& tensor) {
  const std::string device = tensor.is_cpu() ? "" : c10::DeviceTypeName(tensor.device().type(), true) + " ";
  return device + (tensor.is_sparse() ? "sparse " : "") +
         std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

std::string describe(const at::Tensor& tensor) {
  return describe_type(tensor) + "[" + std::to_string(tensor.numel()) + "]";
}

std::string describe(const std::vector<at::Tensor>& tensors) {
  std::string text;
  std::uint64_t checksum = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (i < kMostDescribed) text += (i > 0 ? ", " : "") + describe(tensors[i]);
    checksum =
        codec::mix(codec::mix(checksum, tensors[i].numel()), static_cast<int>(tensors[i].scalar_type()));
  }
  if (tensors.size() <= kMostDescribed) return text;
  return text + " and " + std::to_string(tensors.size() - kMostDescribed) + " more with checksum " +
         std::to_string(checksum >> 32);
}

std::string describe(const c10d::ReduceOp& op) {
  static constexpr std::array kNames = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                        "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  return op.op_ < kNames.size() ? kNames[op.op_] : "op " + std::to_string(op.op_);
}

control::Call describe(const at::Tensor& tensor, const collective::Reduction& reduction, bool over_mpi) {
  std::uint64_t fingerprint = reduction.seed;
  std::vector<codec::Settings> distinct;
  for (const auto& [numel, settings, key] : reduction.parameters) {
    for (const std::int64_t field :
         {numel, std::int64_t{settings.bits}, std::int64_t{settings.block_size},
          static_cast<std::int64_t>(settings.codec), static_cast<std::int64_t>(key)}) {
      fingerprint = codec::mix(fingerprint, field);
    }
    if (!settings.exact() && std::ranges::count(distinct, settings) == 0) distinct.push_back(settings);
  }
  std::string text =
      std::string("all_reduce(") + (reduction.divisor == 1 ? "SUM, " : "AVG, ") + describe(tensor);
  for (const codec::Settings& settings : distinct) text += ", " + codec::describe(settings);
  return {text + (over_mpi ? ", over MPI)" : ")"), fingerprint};
}

}  // namespace cgx::group
