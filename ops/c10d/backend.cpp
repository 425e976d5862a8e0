#include "ops/c10d/backend.h"

#include "ops/c10d/tensor_lists.h"
#include "ops/compat/torch_cgx_mode.h"
#include "ops/group/description.h"
#include "ops/group/gpu/kernel.h"
#include "ops/group/registry.h"
#include "ops/group/work.h"
#include "ops/transport/gloo.h"

namespace cgx::group {
namespace {

using c10d::OpType;

void check_tag(int tag) {
  using transport::Gloo;
  TORCH_CHECK_VALUE(tag < Gloo::kFirstTag || tag > Gloo::kLastTag, "cgx keeps the tags from ",
                    Gloo::kFirstTag, " to ", Gloo::kLastTag, " for itself, got ", tag, ". Use another");
}

}  // namespace

Backend::Backend(std::shared_ptr<Group> group, std::chrono::milliseconds timeout)
    : c10d::Backend(group->membership().rank, group->membership().size()),
      group_(std::move(group)),
      options_(c10::make_intrusive<Options>("cgx", timeout)) {}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  group_->set_timeout(timeout);
}

c10d::ErrorType Backend::getError() {
  return group_->is_broken() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
}

void Backend::abort() {
  group_->abort(group_->membership().describe(rank_) + " aborted the group");
  shutdown();
}

void Backend::shutdown() {
  registry::shut_down(group_);
}

// NCCL needs batch_isend_irecv as one batch. Without GPUs it returns a work for each call, as with Gloo.
bool Backend::supportsCoalescing() const {
  return host_has_gpus();
}

std::string Backend::describe_rank(const char* role, std::int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, role, " must be a rank of the group, from 0 to ", size_ - 1,
                    ", got ", rank);
  return std::string(role) + "=" + std::to_string(group_->membership().members[rank].global_rank);
}

void Backend::check_whole(const char* collective, const Tensors& wholes, const Tensors& parts) const {
  TORCH_CHECK_VALUE(wholes.size() == parts.size(), collective, " needs as many outputs as inputs");
  for (std::size_t i = 0; i < parts.size(); ++i) {
    TORCH_CHECK_VALUE(wholes[i].dtype() == parts[i].dtype() && wholes[i].numel() == parts[i].numel() * size_,
                      collective, " on ", size_, " ranks needs a tensor of ", size_, " times ",
                      describe(parts[i]), ", got ", describe(wholes[i]));
  }
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (auto compression =
          with_torch_errors([&] { return torch_cgx_compression(*group_, tensors, options); })) {
    return group_->all_reduce(tensors[0], std::move(*compression), options.timeout);
  }
  return group_->all_reduce_exactly(tensors, options);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return group_->all_reduce_exactly(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  return group_->run(
      {.call = {"all_reduce_coalesced(" + describe(options.reduceOp) + ", " + describe(tensors) + ")"},
       .type = OpType::ALLREDUCE_COALESCED,
       .outputs = tensors,
       .op = options.reduceOp,
       .timeout = options.timeout,
       .issue = [=](c10d::Backend& inner, Staging& staging) {
         auto staged = staging.in_place(tensors);
         return inner.allreduce_coalesced(staged, staging.options(options));
       }});
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return group_->run({.call = {"reduce(" + describe(options.reduceOp) + ", " + describe(tensors) + ", " +
                               describe_rank("dst", options.rootRank) + ")"},
                      .type = OpType::REDUCE,
                      .outputs = tensors,
                      .op = options.reduceOp,
                      .timeout = options.timeout,
                      .issue = [=](c10d::Backend& inner, Staging& staging) {
                        const bool is_root = inner.getRank() == options.rootRank;
                        auto staged = is_root ? staging.in_place(tensors) : staging.inputs(tensors);
                        return inner.reduce(staged, staging.options(options));
                      }});
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  const Tensors all_inputs = joined(inputs);
  return group_->run(
      {.call = {"reduce_scatter(" + describe(options.reduceOp) + ", " + describe(all_inputs) + ")"},
       .type = OpType::REDUCE_SCATTER,
       .inputs = all_inputs,
       .outputs = outputs,
       .op = options.reduceOp,
       .timeout = options.timeout,
       .issue = [=](c10d::Backend& inner, Staging& staging) {
         auto from = input_lists(staging, inputs);
         auto to = staging.outputs(outputs);
         return inner.reduce_scatter(to, from, staging.options(options));
       }});
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  check_whole("reduce_scatter_tensor", inputs, outputs);
  return group_->run(
      {.call = {"reduce_scatter_tensor(" + describe(options.reduceOp) + ", " + describe(inputs) + ")"},
       .type = OpType::_REDUCE_SCATTER_BASE,
       .inputs = inputs,
       .outputs = outputs,
       .op = options.reduceOp,
       .timeout = options.timeout,
       .issue = [=](c10d::Backend& inner, Staging& staging) {
         auto from = flattened(staging.inputs(inputs));
         auto to = flattened(staging.outputs(outputs));
         if (from.size() == 1) return inner._reduce_scatter_base(to[0], from[0], staging.options(options));
         return inner.reduce_scatter_tensor_coalesced(to, from, staging.options(options));
       }});
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return group_->run(
      {.call = {"broadcast(" + describe(tensors) + ", " + describe_rank("src", options.rootRank) + ")"},
       .type = OpType::BROADCAST,
       .outputs = tensors,
       .timeout = options.timeout,
       .issue = [=](c10d::Backend& inner, Staging& staging) {
         const bool only_read = inner.getRank() == options.rootRank && tensors.size() == 1;
         auto staged = only_read ? staging.inputs(tensors) : staging.in_place(tensors);
         return inner.broadcast(staged, staging.options(options));
       }});
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return group_->run({.call = {"all_gather(" + describe(outputs.empty() ? inputs : outputs[0]) + ")"},
                      .type = OpType::ALLGATHER,
                      .inputs = inputs,
                      .outputs = joined(outputs),
                      .timeout = options.timeout,
                      .issue = [=](c10d::Backend& inner, Staging& staging) {
                        auto from = staging.inputs(inputs);
                        auto to = output_lists(staging, outputs);
                        return inner.allgather(to, from, staging.options(options));
                      }});
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  return group_->run({.call = {"all_gather_coalesced(" + describe(inputs) + ")"},
                      .type = OpType::ALLGATHER_COALESCED,
                      .inputs = inputs,
                      .outputs = joined(outputs),
                      .timeout = options.timeout,
                      .issue = [=](c10d::Backend& inner, Staging& staging) {
                        auto from = staging.inputs(inputs);
                        auto to = output_lists(staging, outputs);
                        if (!staging.is_for_gloo())
                          return gather_each(inner, to, from, staging.options(options));
                        return inner.allgather_coalesced(to, from, staging.options(options));
                      }});
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  check_whole("all_gather_into_tensor", outputs, inputs);
  return group_->run({.call = {"all_gather_into_tensor(" + describe(inputs) + ")"},
                      .type = OpType::_ALLGATHER_BASE,
                      .inputs = inputs,
                      .outputs = outputs,
                      .timeout = options.timeout,
                      .issue = [=](c10d::Backend& inner, Staging& staging) -> WorkPtr {
                        auto from = flattened(staging.inputs(inputs));
                        auto to = flattened(staging.outputs(outputs));
                        if (from.size() > 1 && !staging.is_for_gloo()) {
                          return inner.allgather_into_tensor_coalesced(to, from, staging.options(options));
                        }
                        // One at a time, as Gloo's coalesced form needs tensors of one dtype.
                        WorkPtr work;
                        for (std::size_t i = 0; i < from.size(); ++i) {
                          if (work) work->wait();
                          work = inner._allgather_base(to[i], from[i], staging.options(options));
                        }
                        return work;
                      }});
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return group_->run(
      {.call = {"gather(" + describe(inputs) + ", " + describe_rank("dst", options.rootRank) + ")"},
       .type = OpType::GATHER,
       .inputs = inputs,
       .outputs = joined(outputs),
       .timeout = options.timeout,
       .issue = [=](c10d::Backend& inner, Staging& staging) {
         auto from = staging.inputs(inputs);
         auto to = output_lists(staging, outputs);
         return inner.gather(to, from, staging.options(options));
       }});
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
  Tensors inputs = {input.reshape(-1)};
  TensorLists outputs;
  if (rank_ == options.rootRank) {
    check_whole("gather_single", {output}, inputs);
    outputs.push_back(output.view({size_, input.numel()}).unbind());
  }
  return gather(outputs, inputs, options);
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  return group_->run(
      {.call = {"scatter(" + describe(outputs) + ", " + describe_rank("src", options.rootRank) + ")"},
       .type = OpType::SCATTER,
       .inputs = joined(inputs),
       .outputs = outputs,
       .timeout = options.timeout,
       .issue = [=](c10d::Backend& inner, Staging& staging) {
         auto from = input_lists(staging, inputs);
         auto to = staging.outputs(outputs);
         return inner.scatter(to, from, staging.options(options));
       }});
}

std::vector<std::int64_t> Backend::counts_of(const at::Tensor& tensor,
                                             const std::vector<std::int64_t>& splits) const {
  c10d::checkSplitSizes(splits, tensor, size_);
  if (splits.empty()) return std::vector<std::int64_t>(size_, tensor.numel() / size_);
  const std::int64_t row = tensor.size(0) > 0 ? tensor.numel() / tensor.size(0) : 0;
  return c10::fmap(splits, [row](std::int64_t rows) { return rows * row; });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<std::int64_t>& output_splits,
                               std::vector<std::int64_t>& input_splits,
                               const c10d::AllToAllOptions& options) {
  control::Call call{.text = "all_to_all_single(" + describe_type(input) + ")",
                     .sent = counts_of(input, input_splits),
                     .expected = counts_of(output, output_splits)};
  TORCH_CHECK_VALUE(input.dtype() == output.dtype(), "all_to_all_single needs one dtype, got ",
                    describe_type(input), " and ", describe_type(output));
  return group_->run({.call = std::move(call),
                      .type = OpType::ALLTOALL_BASE,
                      .inputs = {input},
                      .outputs = {output},
                      .timeout = options.timeout,
                      .issue = [=](c10d::Backend& inner, Staging& staging) mutable {
                        auto from = staging.input(input);
                        auto to = staging.output(output);
                        return inner.alltoall_base(to, from, output_splits, input_splits,
                                                   staging.options(options));
                      }});
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(inputs) == size_ && std::ssize(outputs) == size_, "all_to_all needs ", size_,
                    " inputs and outputs, got ", inputs.size(), " and ", outputs.size());
  for (const at::Tensor& tensor : joined({inputs, outputs})) {
    TORCH_CHECK_VALUE(tensor.dtype() == inputs[0].dtype(), "all_to_all needs one dtype, got ",
                      describe_type(inputs[0]), " and ", describe_type(tensor));
  }
  return group_->run({.call = {.text = "all_to_all(" + describe_type(inputs[0]) + ")",
                               .sent = sizes_of(inputs),
                               .expected = sizes_of(outputs)},
                      .type = OpType::ALLTOALL,
                      .inputs = inputs,
                      .outputs = outputs,
                      .timeout = options.timeout,
                      .issue = [=](c10d::Backend& inner, Staging& staging) -> WorkPtr {
                        auto from = flattened(staging.inputs(inputs));
                        auto to = flattened(staging.outputs(outputs));
                        if (!staging.is_for_gloo()) return inner.alltoall(to, from, staging.options(options));
                        exchange_lists(inner, to, from);
                        return nullptr;
                      }});
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  check_tag(tag);
  return group_->run_with(
      destination, {.call = {"send(" + describe(tensors) + ", " + describe_rank("dst", destination) + ")"},
                    .type = OpType::SEND,
                    .inputs = tensors,
                    .issue = [=](c10d::Backend& inner, Staging& staging) {
                      auto staged = staging.inputs(tensors);
                      return inner.send(staged, destination, tag);
                    }});
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  check_tag(tag);
  return group_->run_with(source,
                          {.call = {"recv(" + describe(tensors) + ", " + describe_rank("src", source) + ")"},
                           .type = OpType::RECV,
                           .outputs = tensors,
                           .issue = [=](c10d::Backend& inner, Staging& staging) {
                             auto staged = staging.outputs(tensors);
                             return inner.recv(staged, source, tag);
                           }});
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  check_tag(tag);
  return group_->run_with(control::Wait::kAnyPeer, {.call = {"recv(" + describe(tensors) + ")"},
                                                    .type = OpType::RECVANYSOURCE,
                                                    .outputs = tensors,
                                                    .issue = [=](c10d::Backend& inner, Staging& staging) {
                                                      auto staged = staging.outputs(tensors);
                                                      return inner.recvAnysource(staged, tag);
                                                    }});
}

// The ranks meet on the CPU, whatever device the options name. So no GPU is ever guessed from a rank: the
// only one waited for is the one that this group has used.
WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return group_->run({.call = {"barrier()"},
                      .type = OpType::BARRIER,
                      .timeout = options.timeout,
                      .issue = [](c10d::Backend& inner, Staging& /*staging*/) { return inner.barrier(); }});
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  group_->monitored_barrier(options, wait_all_ranks);
}

}  // namespace cgx::group
