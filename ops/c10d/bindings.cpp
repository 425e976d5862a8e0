// The ops by which the Python shim uses a group.

#include "ops/c10d/bindings.h"

#include <torch/library.h>

#include "ops/c10d/arguments.h"
#include "ops/group/registry.h"
#include "ops/group/rehearsal.h"
#include "ops/group/work.h"

namespace cgx::adapter {
namespace {

group::WorkPtr all_reduce_op(const at::Tensor& tensor, const ProcessGroupPtr& process_group, bool average,
                             std::int64_t bits, const std::string& codec,
                             std::optional<std::int64_t> block_size) {
  const codec::Settings settings =
      group::with_torch_errors([&] { return codec::parse_settings(bits, codec, block_size); });
  const std::shared_ptr<group::Group> group = group_of(*process_group);
  const c10d::ReduceOp op = average ? c10d::ReduceOp::AVG : c10d::ReduceOp::SUM;
  Arguments("all_reduce").check_all_reduce({tensor}, op);
  const group::Compression compression{{{tensor.numel(), settings, 0}}, average};
  return writing_to({tensor}, [&] {
    if (!settings.exact()) return group->all_reduce_with_next_seed(tensor, compression);
    if (group::Group::can_compress(tensor)) return group->all_reduce(tensor, compression);
    return group->all_reduce_exactly({tensor}, {.reduceOp = op});
  });
}

}  // namespace

std::shared_ptr<group::Group> group_of(const c10d::ProcessGroup& process_group) {
  std::shared_ptr<group::Group> group = group::registry::find(process_group.getGroupName());
  TORCH_CHECK_VALUE(group, "compression needs a process group with the cgx backend, but this one's is '",
                    process_group.getBackendName(),
                    "'. Create it with init_process_group(\"cgx\") or new_group(backend=\"cgx\")");
  return group;
}

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.def("_all_reduce", all_reduce_op);
  library.def(
      "_add_nccl(__torch__.torch.classes.c10d.ProcessGroup carrier, str name, str prefix, int[] ranks, "
      "int timeout_ms, int? max_ctas) -> ()");  // the shim implements it
  // `like` is a tensor on the device to try.
  library.def("_rehearse", [](const ProcessGroupPtr& process_group, const at::Tensor& like) {
    return group::rehearse(*group_of(*process_group), like.device(), {group::kDefaultTestBucket}, false);
  });
  library.def("_measure_bandwidth", [](const ProcessGroupPtr& process_group, const at::Tensor& like) {
    return group::measure_bandwidth(*group_of(*process_group), like.device());
  });
  library.def("_keep_plain_calls_exact", group::registry::keep_plain_calls_exact);
  library.def("_confirm_gpu_results", group::registry::confirm_gpu_results);
}

}  // namespace cgx::adapter
