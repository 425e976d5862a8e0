#include "ops/c10d/backend.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/version.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "ops/c10d/arguments.h"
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
using group::describe_shapes;
using group::describe_type;

// Its sizes differ between ranks, and are compared pair by pair.
control::Call describe_all_to_all(std::string_view name, const Tensors& tensors, int rank,
                                  std::vector<std::int64_t> sent, std::vector<std::int64_t> expected) {
  Arguments(name).check_one_dtype(tensors);
  TORCH_CHECK_VALUE(sent[rank] == expected[rank], "in ", name, ", this rank sends itself ", sent[rank],
                    " values, but expects ", expected[rank]);
  control::Call call = describe_call(name, {describe_type(tensors[0])});
  call.sent = std::move(sent);
  call.expected = std::move(expected);
  return call;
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

// torch takes a default group that can split and has a device for NCCL's. Before 2.16 it then fails to make
// any other group with the nccl backend.
bool Backend::supportsSplitting() const {
  const bool is_mistaken =
      !CGX_TORCH_AT_LEAST(2, 16) && group_->membership().is_default && getBoundDeviceId();
  return CGX_TORCH_AT_LEAST(2, 9) && !is_mistaken;
}

// The part is a group like any other, with connections of its own. Only the shim can make one.
c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  std::vector<std::int64_t> global_ranks;
  global_ranks.reserve(ranks.size());
  for (const int rank : ranks) global_ranks.push_back(global_rank_of("each rank of a split", rank));
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  const auto part = c10::make_intrusive<c10d::ProcessGroup>(store, own - ranks.begin(), ranks.size());
  torch::jit::Stack arguments = {part, versions::name_in(*options), global_ranks,
                                 std::int64_t{options->timeout.count()}};
  c10::Dispatcher::singleton().findSchemaOrThrow("cgx::_add_backend", "").callBoxed(arguments);
  return part->getBackend(at::kCPU);
}

int Backend::global_rank_of(const char* role, std::int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, role, " must be a rank of the group, from 0 to ", size_ - 1,
                    ", got ", rank);
  return group_->membership().members[rank].global_rank;
}

group::Argument Backend::describe_rank(const char* role, std::int64_t rank) const {
  return {role + ("=" + std::to_string(global_rank_of(role, rank))), static_cast<std::uint64_t>(rank)};
}

void Backend::check_transfer(const char* call, const Tensors& read, const Tensors& written, int peer,
                             int tag) const {
  using transport::Gloo;
  const Arguments arguments(call);
  const Tensors tensors = joined({read, written});
  arguments.check_count("tensors", tensors.size(), 1);
  arguments.check_tensors(read, written);
  TORCH_CHECK_VALUE(peer != rank_ || !tensors[0].is_cpu(), call, " needs a rank other than the caller, got ",
                    group_->membership().members[peer].global_rank);
  TORCH_CHECK_VALUE(tag < Gloo::kFirstTag || tag > Gloo::kLastTag, "cgx keeps the tags from ",
                    Gloo::kFirstTag, " to ", Gloo::kLastTag, " for itself, got ", tag, ". Use another");
}

template <typename CallOptions, typename Issue>
WorkPtr Backend::run(control::Call call, OpType type, Tensors inputs, const Tensors& outputs,
                     const CallOptions& options, Issue issue) {
  group::Operation operation{std::move(call), type, std::move(inputs), outputs};
  if constexpr (requires { options.reduceOp; }) operation.op = options.reduceOp;
  if constexpr (requires { options.rootRank; }) operation.peer = static_cast<int>(options.rootRank);
  operation.timeout = options.timeout;
  operation.issue = [=](c10d::Backend& inner, Staging& staging) mutable {
    return issue(inner, staging, staging.options(options));
  };
  return writing_to(outputs, [&] { return group_->run(std::move(operation)); });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  Arguments("all_reduce").check_all_reduce(tensors, options.reduceOp);
  auto compression = group::with_torch_errors([&] { return compat::compression_for(tensors, options); });
  return writing_to(tensors, [&] {
    if (compression) return group_->all_reduce(tensors[0], std::move(*compression), options.timeout);
    return group_->all_reduce_exactly(tensors, options);
  });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  const Arguments arguments("all_reduce_coalesced");
  arguments.check_tensors({}, tensors);
  arguments.check_one_dtype(tensors);
  arguments.check_op(options.reduceOp, tensors);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto staged = staging.in_place(tensors);
    return inner.allreduce_coalesced(staged, inner_options);
  };
  return run(describe_call("all_reduce_coalesced", {describe(options.reduceOp), describe(tensors)}),
             OpType::ALLREDUCE_COALESCED, {}, tensors, options, issue);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const Arguments arguments("reduce");
  arguments.check_count("tensors", tensors.size(), 1);
  arguments.check_tensors(tensors, rank_ == options.rootRank ? tensors : Tensors());
  arguments.check_op(options.reduceOp, tensors);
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
  const Arguments arguments("reduce_scatter");
  arguments.check_count("outputs", outputs.size(), 1);
  arguments.check_count("lists", inputs.size(), 1);
  arguments.check_tensors(inputs[0], outputs);
  arguments.check_uneven_list(outputs[0], inputs[0], size_, rank_);
  arguments.check_op(options.reduceOp, outputs);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    return versions::reduce_scatter(inner, to, from, inner_options);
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
  const Arguments arguments("reduce_scatter_tensor");
  arguments.check_tensors(inputs, outputs);
  arguments.check_wholes(inputs, outputs, size_);
  arguments.check_op(options.reduceOp, outputs);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    const auto from = flattened(staging.input(inputs));
    return versions::reduce_scatter_flat(inner, flattened(staging.output(outputs)), from, inner_options);
  };
  return run(describe_call("reduce_scatter_tensor", {describe(options.reduceOp), describe(inputs)}),
             OpType::_REDUCE_SCATTER_BASE, inputs, outputs, options, issue);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const bool only_read = rank_ == options.rootRank && tensors.size() == 1;
  const Arguments arguments("broadcast");
  arguments.check_tensors(tensors, only_read ? Tensors() : tensors);
  arguments.check_like(tensors[0], tensors);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto staged = only_read ? staging.input(tensors) : staging.in_place(tensors);
    return inner.broadcast(staged, inner_options);
  };
  return run(describe_call("broadcast", {describe(tensors), describe_rank("src", options.rootRank)}),
             OpType::BROADCAST, {}, tensors, options, issue);
}

// A gather returns the other ranks' values in the shape that this rank has in mind, so shapes must agree.
WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const Arguments arguments("all_gather");
  arguments.check_tensors(inputs, joined(outputs));
  arguments.check_count("lists", outputs.size(), inputs.size());
  arguments.check_like(inputs[0], inputs);
  for (const Tensors& list : outputs)
    arguments.check_uneven_list(inputs[0], list, size_ * inputs.size(), rank_);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    return inner.allgather(to, from, inner_options);
  };
  return run(describe_call("all_gather", {describe_shapes(outputs[0])}), OpType::ALLGATHER, inputs,
             joined(outputs), options, issue);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  Tensors outputs = {output};
  Tensors inputs = {input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  const Arguments arguments("all_gather_coalesced");
  arguments.check_tensors(inputs, joined(outputs));
  arguments.check_count("lists", outputs.size(), size_);
  for (const Tensors& list : outputs) {
    arguments.check_count("tensors in a list", list.size(), inputs.size());
    for (std::size_t i = 0; i < list.size(); ++i) arguments.check_like(inputs[i], {list[i]});
  }
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    if (!staging.is_for_gloo()) return gather_each(inner, to, from, inner_options);
    return inner.allgather_coalesced(to, from, inner_options);
  };
  return run(describe_call("all_gather_coalesced", {describe_shapes(inputs)}), OpType::ALLGATHER_COALESCED,
             inputs, joined(outputs), options, issue);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  const Arguments arguments("all_gather_into_tensor");
  arguments.check_tensors(inputs, outputs);
  arguments.check_wholes(outputs, inputs, size_);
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
  return run(describe_call("all_gather_into_tensor", {describe_shapes(inputs)}), OpType::_ALLGATHER_BASE,
             inputs, outputs, options, issue);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const Arguments arguments("gather");
  arguments.check_count("inputs", inputs.size(), 1);
  arguments.check_count("lists on this rank", outputs.size(), rank_ == options.rootRank ? 1 : 0);
  arguments.check_tensors(inputs, joined(outputs));
  for (const Tensors& list : outputs) arguments.check_list(inputs[0], list, size_);
  const auto issue = [=](c10d::Backend& inner, Staging& staging, const auto& inner_options) {
    auto from = staging.input(inputs);
    auto to = staging.output(outputs);
    return inner.gather(to, from, inner_options);
  };
  return run(describe_call("gather", {describe_shapes(inputs), describe_rank("dst", options.rootRank)}),
             OpType::GATHER, inputs, joined(outputs), options, issue);
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
  Tensors inputs = {input};
  TensorLists outputs;
  if (rank_ == options.rootRank) {
    Arguments("gather_single").check_wholes({output}, inputs, size_);
    std::vector<std::int64_t> stacked = input.sizes().vec();
    stacked.insert(stacked.begin(), size_);
    outputs.push_back(output.view(stacked).unbind());
  }
  return gather(outputs, inputs, options);
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  const Arguments arguments("scatter");
  arguments.check_count("outputs", outputs.size(), 1);
  arguments.check_count("lists on this rank", inputs.size(), rank_ == options.rootRank ? 1 : 0);
  arguments.check_tensors(joined(inputs), outputs);
  for (const Tensors& list : inputs) arguments.check_list(outputs[0], list, size_);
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
  Arguments("all_to_all_single").check_tensors({input}, {output});
  control::Call call = describe_all_to_all("all_to_all_single", {input, output}, rank_,
                                           counts_of(input, input_splits), counts_of(output, output_splits));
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
  Arguments("all_to_all").check_tensors(inputs, outputs);
  control::Call call = describe_all_to_all("all_to_all", joined({inputs, outputs}), rank_, sizes_of(inputs),
                                           sizes_of(outputs));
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
  check_transfer("send", tensors, {}, destination, tag);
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
  check_transfer("recv", {}, tensors, source, tag);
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
  check_transfer("recv", {}, tensors, control::Wait::kAnyPeer, tag);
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
