#include "ops/c10d/backend.h"

#include "ops/compat/torch_cgx_mode.h"
#include "ops/group/gpu/kernel.h"
#include "ops/group/registry.h"
#include "ops/group/work.h"
#include "ops/transport/gloo.h"

namespace cgx::adapter {
namespace {

using c10d::OpType;
using group::describe;
using group::describe_call;
using group::describe_type;

void check_tag(int tag) {
  using transport::Gloo;
  TORCH_CHECK_VALUE(tag < Gloo::kFirstTag || tag > Gloo::kLastTag, "cgx keeps the tags from ",
                    Gloo::kFirstTag, " to ", Gloo::kLastTag, " for itself, got ", tag, ". Use another");
}

// Its sizes differ between ranks, and are compared pair by pair.
control::Call describe_all_to_all(std::string_view name, const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.dtype() == tensors[0].dtype(), name, " needs one dtype, got ",
                      describe_type(tensors[0]).text, " and ", describe_type(tensor).text);
  }
  return describe_call(name, {describe_type(tensors[0])});
}

}  // namespace

Backend::Backend(std::shared_ptr<group::Group> group, std::chrono::milliseconds timeout)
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
  group::registry::shut_down(group_);
}

// NCCL needs batch_isend_irecv as one batch. Without GPUs it returns a work for each call, as with Gloo.
bool Backend::supportsCoalescing() const {
  return group::host_has_gpus();
}

group::Argument Backend::describe_rank(const char* role, std::int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, role, " must be a rank of the group, from 0 to ", size_ - 1,
                    ", got ", rank);
  const int global_rank = group_->membership().members[rank].global_rank;
  return {role + ("=" + std::to_string(global_rank)), static_cast<std::uint64_t>(rank)};
}

void Backend::check_whole(const char* collective, const Tensors& wholes, const Tensors& parts) const {
  TORCH_CHECK_VALUE(wholes.size() == parts.size(), collective, " needs as many outputs as inputs");
  for (std::size_t i = 0; i < parts.size(); ++i) {
    TORCH_CHECK_VALUE(wholes[i].dtype() == parts[i].dtype() && wholes[i].numel() == parts[i].numel() * size_,
                      collective, " on ", size_, " ranks needs a tensor of ", size_, " times ",
                      describe(parts[i]).text, ", got ", describe(wholes[i]).text);
  }
}

template <typename CallOptions, typename Issue>
WorkPtr Backend::run(control::Call call, OpType type, Tensors inputs, Tensors outputs,
                     const CallOptions& options, Issue issue) {
  group::Operation operation{std::move(call), type, std::move(inputs), std::move(outputs)};
  if constexpr (requires { options.reduceOp; }) operation.op = options.reduceOp;
  operation.timeout = options.timeout;
  operation.issue = [=](c10d::Backend& inner, Staging& staging) mutable {
    return issue(inner, staging, staging.options(options));
  };
  return group_->run(std::move(operation));
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (auto compression =
          group::with_torch_errors([&] { return compat::compression_for(tensors, options); })) {
    return group_->all_reduce(tensors[0], std::move(*compression), options.timeout);
  }
  return group_->all_reduce_exactly(tensors, options);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return group_->all_reduce_exactly(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto staged = staging.in_place(tensors);
    return inner.allreduce_coalesced(staged, inner_options);
  };
  return run(describe_call("all_reduce_coalesced", {describe(options.reduceOp), describe(tensors)}),
             OpType::ALLREDUCE_COALESCED, {}, tensors, options, issue);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto staged = inner.getRank() == options.rootRank ? staging.in_place(tensors) : staging.input(tensors);
    return inner.reduce(staged, inner_options);
  };
  return run(describe_call("reduce", {describe(options.reduceOp), describe(tensors),
                                      describe_rank("dst", options.rootRank)}),
             OpType::REDUCE, {}, tensors, options, issue);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    return inner.reduce_scatter(to, from, inner_options);
  };
  return run(describe_call("reduce_scatter", {describe(options.reduceOp), describe(joined(inputs))}),
             OpType::REDUCE_SCATTER, joined(inputs), outputs, options, issue);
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
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = flattened(staging.input(inputs));
    auto to = flattened(staging.output(outputs));
    if (from.size() == 1) return inner._reduce_scatter_base(to[0], from[0], inner_options);
    return inner.reduce_scatter_tensor_coalesced(to, from, inner_options);
  };
  return run(describe_call("reduce_scatter_tensor", {describe(options.reduceOp), describe(inputs)}),
             OpType::_REDUCE_SCATTER_BASE, inputs, outputs, options, issue);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    const bool only_read = inner.getRank() == options.rootRank && tensors.size() == 1;
    auto staged = only_read ? staging.input(tensors) : staging.in_place(tensors);
    return inner.broadcast(staged, inner_options);
  };
  return run(describe_call("broadcast", {describe(tensors), describe_rank("src", options.rootRank)}),
             OpType::BROADCAST, {}, tensors, options, issue);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    return inner.allgather(to, from, inner_options);
  };
  return run(describe_call("all_gather", {describe(outputs.empty() ? inputs : outputs[0])}),
             OpType::ALLGATHER, inputs, joined(outputs), options, issue);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    if (!staging.is_for_gloo()) return gather_each(inner, to, from, inner_options);
    return inner.allgather_coalesced(to, from, inner_options);
  };
  return run(describe_call("all_gather_coalesced", {describe(inputs)}), OpType::ALLGATHER_COALESCED, inputs,
             joined(outputs), options, issue);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  check_whole("all_gather_into_tensor", outputs, inputs);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = flattened(staging.input(inputs));
    auto to = flattened(staging.output(outputs));
    if (from.size() > 1 && !staging.is_for_gloo()) {
      return inner.allgather_into_tensor_coalesced(to, from, inner_options);
    }
    // One at a time, as Gloo's coalesced form needs tensors of one dtype.
    WorkPtr work;
    for (std::size_t i = 0; i < from.size(); ++i) {
      group::wait_for(work);
      work = inner._allgather_base(to[i], from[i], inner_options);
    }
    return work;
  };
  return run(describe_call("all_gather_into_tensor", {describe(inputs)}), OpType::_ALLGATHER_BASE, inputs,
             outputs, options, issue);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    return inner.gather(to, from, inner_options);
  };
  return run(describe_call("gather", {describe(inputs), describe_rank("dst", options.rootRank)}),
             OpType::GATHER, inputs, joined(outputs), options, issue);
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
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    return inner.scatter(to, from, inner_options);
  };
  return run(describe_call("scatter", {describe(outputs), describe_rank("src", options.rootRank)}),
             OpType::SCATTER, joined(inputs), outputs, options, issue);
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
  control::Call call = describe_all_to_all("all_to_all_single", {input, output});
  call.sent = counts_of(input, input_splits);
  call.expected = counts_of(output, output_splits);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) mutable {
    auto from = staging.input(input);
    auto to = staging.output(output);
    return inner.alltoall_base(to, from, output_splits, input_splits, inner_options);
  };
  return run(std::move(call), OpType::ALLTOALL_BASE, {input}, {output}, options, issue);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(inputs) == size_ && std::ssize(outputs) == size_, "all_to_all needs ", size_,
                    " inputs and outputs, got ", inputs.size(), " and ", outputs.size());
  control::Call call = describe_all_to_all("all_to_all", joined({inputs, outputs}));
  call.sent = sizes_of(inputs);
  call.expected = sizes_of(outputs);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) -> WorkPtr {
    auto from = flattened(staging.input(inputs));
    auto to = flattened(staging.output(outputs));
    if (!staging.is_for_gloo()) return inner.alltoall(to, from, inner_options);
    exchange_lists(inner, to, from);
    return nullptr;
  };
  return run(std::move(call), OpType::ALLTOALL, inputs, outputs, options, issue);
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  check_tag(tag);
  return group_->transfer(
      {.call = describe_call("send", {describe(tensors), describe_rank("dst", destination)}),
       .type = OpType::SEND,
       .inputs = tensors,
       .peer = destination,
       .issue = [=](c10d::Backend& inner, Staging& staging) {
         auto staged = staging.input(tensors);
         return inner.send(staged, destination, tag);
       }});
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  check_tag(tag);
  return group_->transfer({.call = describe_call("recv", {describe(tensors), describe_rank("src", source)}),
                           .type = OpType::RECV,
                           .outputs = tensors,
                           .peer = source,
                           .issue = [=](c10d::Backend& inner, Staging& staging) {
                             auto staged = staging.output(tensors);
                             return inner.recv(staged, source, tag);
                           }});
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  check_tag(tag);
  return group_->transfer({.call = describe_call("recv", {describe(tensors)}),
                           .type = OpType::RECVANYSOURCE,
                           .outputs = tensors,
                           .peer = control::Wait::kAnyPeer,
                           .issue = [=](c10d::Backend& inner, Staging& staging) {
                             auto staged = staging.output(tensors);
                             return inner.recvAnysource(staged, tag);
                           }});
}

// The ranks meet on the CPU, whatever device the options name. So no GPU is ever guessed from a rank: the
// only one waited for is the one that this group has used.
WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return group_->run({.call = describe_call("barrier"),
                      .type = OpType::BARRIER,
                      .timeout = options.timeout,
                      .issue = [](c10d::Backend& inner, Staging& /*staging*/) { return inner.barrier(); }});
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  group_->monitored_barrier(options, wait_all_ranks);
}

}  // namespace cgx::adapter
