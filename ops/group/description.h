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

// While it lives, the calls of this thread say what they are for, as in "all_reduce(SUM, float32[]) for the
// sum of the batches' weights". Users did not write our own calls, and would not know them by their
// arguments.
class Purpose {
 public:
  // A call with a `kind` matches only calls of that kind, so it is never taken for one of the program's.
  explicit Purpose(std::string text, std::string_view kind = {});
  Purpose(const Purpose&) = delete;
  Purpose& operator=(const Purpose&) = delete;
  ~Purpose();

  static void add_to(control::Call& call);

 private:
  const std::string text_;
  const std::uint64_t kind_;
  const Purpose* const outer_;
};

// As in "float32", or "cuda float32".
Argument describe_type(const at::Tensor& tensor);

// As in "float32[1000]": the number of values, in whatever shape.
Argument describe(const at::Tensor& tensor);
Argument describe(const std::vector<at::Tensor>& tensors);
Argument describe(const c10d::ReduceOp& op);

// As in "float32[2, 3]". Dimensions of size 1 are not compared, since they move no value.
Argument describe_shape(const at::Tensor& tensor);
Argument describe_shapes(const std::vector<at::Tensor>& tensors);

// As in "broadcast(float32[1000], src=0)".
control::Call describe_call(std::string_view name, const std::vector<Argument>& arguments = {});
control::Call describe_call(const at::Tensor& tensor, const collective::Reduction& reduction, bool over_mpi);

}  // namespace cgx::group
