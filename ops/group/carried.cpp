#include "ops/group/carried.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <ATen/NumericUtils.h>

#include <algorithm>
#include <cfenv>
#include <functional>
#include <span>
#include <type_traits>

namespace cgx::group {
namespace {

using c10d::ReduceOp;

// Several ranks do the same arithmetic, each on whichever thread is at hand. They must get the same bits,
// even if one of those threads flushes denormals.
class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultRounding(const DefaultRounding&) = delete;
  DefaultRounding& operator=(const DefaultRounding&) = delete;
  ~DefaultRounding() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_{};
};

// As in torch, a NaN wins.
template <typename IsBetter>
struct Extreme {
  template <typename Value>
  Value operator()(Value first, Value second) const {
    return at::_isnan(second) || IsBetter()(second, first) ? second : first;
  }
};

// Integers wrap around, which C++ allows only of unsigned ones.
template <typename Arithmetic>
struct Wrapping {
  template <typename Value>
  Value operator()(Value first, Value second) const {
    using Operand = std::conditional_t<std::is_integral_v<Value>, std::uint64_t, Value>;
    return static_cast<Value>(Arithmetic()(static_cast<Operand>(first), static_cast<Operand>(second)));
  }
};

template <typename Value, typename Function>
void fold_values(std::span<std::byte> into, std::span<const std::byte> from) {
  const DefaultRounding rounding;
  auto* const sums = reinterpret_cast<Value*>(into.data());
  const auto* const values = reinterpret_cast<const Value*>(from.data());
  std::transform(sums, sums + into.size() / sizeof(Value), values, sums, Function());
}

template <typename Value>
control::Call::Fold fold_for(ReduceOp::RedOpType op) {
  if (op == ReduceOp::SUM || op == ReduceOp::AVG) return fold_values<Value, Wrapping<std::plus<>>>;
  if (op == ReduceOp::PRODUCT) return fold_values<Value, Wrapping<std::multiplies<>>>;
  if (op == ReduceOp::MIN) return fold_values<Value, Extreme<std::less<>>>;
  if (op == ReduceOp::MAX) return fold_values<Value, Extreme<std::greater<>>>;
  if constexpr (std::is_integral_v<Value>) {
    if (op == ReduceOp::BAND) return fold_values<Value, std::bit_and<Value>>;
    if (op == ReduceOp::BOR) return fold_values<Value, std::bit_or<Value>>;
    if (op == ReduceOp::BXOR) return fold_values<Value, std::bit_xor<Value>>;
  }
  return nullptr;
}

// Wide enough that the result is rounded only once, and that an average does not overflow on the way.
std::optional<at::ScalarType> carried_type(at::ScalarType type, ReduceOp::RedOpType op) {
  switch (type) {
    case at::kHalf:
    case at::kBFloat16:
      return op == ReduceOp::MIN || op == ReduceOp::MAX ? type : at::kFloat;
    case at::kFloat:
    case at::kDouble:
      return type;
    case at::kBool:
    case at::kByte:
    case at::kChar:
    case at::kShort:
    case at::kInt:
    case at::kLong:
      return op == ReduceOp::AVG ? at::kLong : type;
    default:
      return std::nullopt;
  }
}

}  // namespace

std::optional<CarriedValues> CarriedValues::of_all_reduce(const at::Tensor& tensor, const ReduceOp& op) {
  const std::optional<at::ScalarType> type = carried_type(tensor.scalar_type(), op.op_);
  if (!type || !tensor.is_cpu() || tensor.layout() != at::kStrided) return std::nullopt;
  const control::Call::Fold fold = AT_DISPATCH_ALL_TYPES_AND3(
      at::kHalf, at::kBFloat16, at::kBool, *type, "all_reduce", [&] { return fold_for<scalar_t>(op.op_); });
  if (fold == nullptr) return std::nullopt;
  CarriedValues values(tensor, *type, fold);
  values.averages_ = op.op_ == ReduceOp::AVG;
  return values;
}

// A maximum keeps the dtype. Only the root has values, so none are ever compared.
std::optional<CarriedValues> CarriedValues::of_broadcast(const at::Tensor& tensor, bool is_root) {
  std::optional<CarriedValues> values = of_all_reduce(tensor, ReduceOp::MAX);
  if (values) std::tie(values->is_input_, values->is_output_) = std::pair(is_root, !is_root);
  return values;
}

bool CarriedValues::is_stored_as_carried() const {
  return tensor_.scalar_type() == type_ && tensor_.is_contiguous() && !tensor_.is_neg();
}

at::Tensor CarriedValues::view_of(Blob& values) const {
  return at::from_blob(values.data(), tensor_.sizes(), type_);
}

Blob CarriedValues::read() const {
  if (!is_input_) return {};
  if (is_stored_as_carried()) {
    const auto* const first = static_cast<const std::byte*>(tensor_.const_data_ptr());
    return {first, first + bytes()};
  }
  Blob values(bytes());
  const at::NoGradGuard no_grad;
  view_of(values).copy_(tensor_);
  return values;
}

void CarriedValues::write(Blob values, int group_size) const {
  if (!is_output_) return;
  TORCH_CHECK(values.size() == bytes(), "cgx got ", values.size(), " bytes from the other ranks, and not ",
              bytes());
  const DefaultRounding rounding;
  if (averages_) {
    AT_DISPATCH_FLOATING_TYPES_AND(at::kLong, type_, "all_reduce", [&] {
      const std::span sums(reinterpret_cast<scalar_t*>(values.data()), tensor_.numel());
      for (scalar_t& sum : sums) sum /= static_cast<scalar_t>(group_size);
    });
  }
  if (is_stored_as_carried()) {
    std::ranges::copy(values, static_cast<std::byte*>(tensor_.data_ptr()));
  } else {
    tensor_.copy_(view_of(values));
  }
}

}  // namespace cgx::group
