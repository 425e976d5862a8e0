// Stands in for torch's NCCL backend, and refuses whatever either version of it, or NCCL itself, does not
// promise. Gloo moves the values, when the stream gets to them. As in NCCL, a send blocks its stream until it
// is received, messages have no tags, and work whose peer has failed hangs until it is aborted.

#include <torch/library.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <atomic>
#include <thread>

#include "ops/c10d/tensor_lists.h"
#include "ops/c10d/versions.h"
#include "ops/transport/gloo.h"
#include "tests/gpu/emulation/device.h"

namespace emulated {
namespace {

using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Gloo = c10d::Backend;

// Faults that a test can plant.
std::atomic<bool> corrupts = false;  // spoils the results of all-gathers
std::atomic<bool> blocks = false;    // keeps the host inside its calls, as while connecting
std::atomic<std::int64_t> all_to_all_delay_ms = 0;

class TransferWork final : public c10d::Work {
 public:
  explicit TransferWork(Point end) : end_(end) {}

  bool isCompleted() override { return poll(end_); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (grants(role_of(current_stream()) + " for nccl")) queue_wait(current_stream(), end_);
    return true;
  }

 private:
  const Point end_;
};

// Gloo has AVG only from torch 2.8 on.
template <typename Options, typename Reduce>
WorkPtr averaged(const Gloo& gloo, Options options, const Tensors& results, const Reduce& reduce) {
  if (options.reduceOp.op_ != c10d::ReduceOp::AVG) return reduce(options);
  options.reduceOp = c10d::ReduceOp::SUM;
  cgx::group::wait_for(reduce(options));
  for (const at::Tensor& result : results) result.div_(gloo.getSize());
  return nullptr;
}

class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(const c10::intrusive_ptr<Gloo>& gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(gloo) {}

  const std::string getBackendName() const override { return "nccl"; }  // NOLINT(*-const-return-type)
  void setTimeout(std::chrono::milliseconds /*timeout*/) CGX_OVERRIDE_FROM_2_9 {}
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }
  void eagerConnectSingleDevice(at::Device /*device*/) override { connected_ = true; }

  void abort() override {
    note("nccl: abort");
    *ended_ = true;
    ended_->notify_all();
    cgx::transport::Gloo(gloo_, {}).abort();
  }

  void shutdown() override {
    note(is_reached(last_) && is_reached(end_of(stream_)) ? "nccl: shutdown" : "nccl: shutdown too early");
    *ended_ = true;
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective(options, {tensors}, [=](Gloo& gloo, Lists& all) {
      return averaged(gloo, options, all[0], [&](auto& how) { return gloo.allreduce(all[0], how); });
    });
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return collective(options, {tensors}, [=](Gloo& gloo, Lists& all) {
      return averaged(gloo, options, all[0],
                      [&](auto& how) { return gloo.allreduce_coalesced(all[0], how); });
    });
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective(options, {tensors}, [=](Gloo& gloo, Lists& all) {
      if (gloo.getRank() != options.rootRank) all[0][0] = all[0][0].clone();
      return averaged(gloo, options, all[0], [&](auto& how) { return gloo.reduce(all[0], how); });
    });
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective(options, {tensors},
                      [=](Gloo& gloo, Lists& all) { return gloo.broadcast(all[0], options); });
  }
  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return with_lists(options, outputs, inputs,
                      [](Gloo& gloo, Lists& to, Tensors& from) { return gloo.allgather(to, from); });
  }
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return with_lists(options, outputs, inputs,
                      [=](Gloo& gloo, Lists& to, Tensors& from) { return gloo.gather(to, from, options); });
  }
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    return with_lists(options, inputs, outputs,
                      [=](Gloo& gloo, Lists& from, Tensors& to) { return gloo.scatter(to, from, options); });
  }
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return with_lists(options, inputs, outputs, [=](Gloo& gloo, Lists& from, Tensors& to) {
      return averaged(gloo, options, to,
                      [&](auto& how) { return cgx::versions::reduce_scatter(gloo, to, from, how); });
    });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(output.numel() == size_ * input.numel(), "the parts must be equal");
    note("nccl: all-gather");
    return collective(options, {{output, input}}, [](Gloo& gloo, Lists& all) {
      at::Tensor own = all[0][1].clone();  // NCCL lets it lie in the output
      WorkPtr work = gloo._allgather_base(all[0][0], own);
      work->wait();
      if (corrupts) all[0][0].view(at::kByte).bitwise_xor_(1);
      return work;
    });
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    for (std::size_t i = 0; i < inputs.size(); ++i) _allgather_base(outputs[i], inputs[i], options);
    return nullptr;
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return collective(options, {{output, input}}, [=](Gloo& gloo, Lists& all) {
      return averaged(gloo, options, {all[0][0]}, [&](auto& how) {
        return cgx::versions::reduce_scatter_flat(gloo, {all[0][0]}, {all[0][1]}, how);
      });
    });
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    for (std::size_t i = 0; i < inputs.size(); ++i) _reduce_scatter_base(outputs[i], inputs[i], options);
    return nullptr;
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& expected,
                        std::vector<std::int64_t>& sent, const c10d::AllToAllOptions& options) override {
    TORCH_CHECK(!output.is_alias_of(input), "an all-to-all cannot be in place");
    note("nccl: all-to-all");
    return collective(options, {{output, input}}, [=](Gloo& gloo, Lists& all) mutable {
      std::this_thread::sleep_for(std::chrono::milliseconds(all_to_all_delay_ms));
      return gloo.alltoall_base(all[0][0], all[0][1], expected, sent);
    });
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return collective(options, {outputs, inputs}, [](Gloo& gloo, Lists& all) -> WorkPtr {
      cgx::adapter::exchange_lists(gloo, all[0], all[1]);  // older Gloo has no such form
      return nullptr;
    });
  }

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer(&Gloo::send, tensors, peer);
  }
  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer(&Gloo::recv, tensors, peer);
  }

  void startCoalescing() override { TORCH_CHECK(!std::exchange(in_group_, true), "a group is open already"); }

  WorkPtr endCoalescing() override {
    TORCH_CHECK(std::exchange(in_group_, false), "no group is open");
    if (group_.empty()) return nullptr;
    TORCH_CHECK(connected_, "all ranks must take part in a communicator's first group");
    return launch_transfers();
  }

 private:
  using Transfer = std::function<WorkPtr(Gloo&)>;

  Tensors checked(const Tensors& tensors) const {
    TORCH_CHECK(!*ended_, "the communicator has been aborted or destroyed");
    for (const at::Tensor& tensor : tensors) {
      const at::ScalarType type = tensor.scalar_type();
      TORCH_CHECK(tensor.device() == getBoundDeviceId(), "the communicator is bound to another device");
      TORCH_CHECK(tensor.layout() == at::kStrided && tensor.is_contiguous(), "tensors must be contiguous");
      TORCH_CHECK(type == at::kChar || type == at::kByte || type == at::kInt || type == at::kLong ||
                      type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble,
                  "NCCL has no ", type);
    }
    return c10::fmap(tensors, on_host);
  }

  void launch(StreamId stream, const std::function<void(Gloo&)>& work) {
    queue(stream, "nccl", [work, gloo = gloo_, ended = ended_] {
      try {
        if (!*ended) work(*gloo);
      } catch (const std::exception& error) {
        note(std::string("nccl hangs: ") + error.what());
        ended->wait(false);
      }
    });
  }

  template <typename Options>
  WorkPtr collective(const Options& options, Lists lists, const std::function<WorkPtr(Gloo&, Lists&)>& work) {
    TORCH_CHECK(!in_group_, "collectives in a group are not emulated");
    if constexpr (requires { options.asyncOp; }) {
      TORCH_CHECK(!options.asyncOp, "only collectives on the current stream are emulated");
    }
    if constexpr (requires { options.reduceOp; }) {
      using Op = c10d::ReduceOp;
      const Op::RedOpType op = options.reduceOp.op_;
      TORCH_CHECK(op != Op::BAND && op != Op::BOR && op != Op::BXOR, "NCCL has no bitwise ops");
      TORCH_CHECK(op != Op::AVG || lists[0][0].is_floating_point(), "NCCL's integer sum overflows in AVG");
    }
    for (Tensors& list : lists) list = checked(list);
    note("nccl: collective");
    blocks.wait(true);
    connected_ = true;
    launch(current_stream(), [=](Gloo& gloo) mutable { cgx::group::wait_for(work(gloo, lists)); });
    last_ = end_of(current_stream());
    return nullptr;
  }

  template <typename Options>
  WorkPtr with_lists(const Options& options, Lists lists, const Tensors& single,
                     const std::function<WorkPtr(Gloo&, Lists&, Tensors&)>& work) {
    TORCH_CHECK(single.size() == 1 && lists.size() <= 1, "expecting one tensor only");
    lists.push_back(single);
    return collective(options, lists, [work](Gloo& gloo, Lists& all) {
      Lists leading(all.begin(), all.end() - 1);
      return work(gloo, leading, all.back());
    });
  }

  WorkPtr transfer(decltype(&Gloo::send) direction, const Tensors& tensors, int peer) {
    group_.emplace_back(
        [=, aliases = checked(tensors)](Gloo& gloo) mutable { return (gloo.*direction)(aliases, peer, 0); });
    keep_memory(tensors.at(0));
    return in_group_ ? nullptr : launch_transfers();
  }

  WorkPtr launch_transfers() {
    note("nccl: transfers");
    queue_wait(stream_, end_of(current_stream()));
    launch(stream_, [transfers = std::exchange(group_, {})](Gloo& gloo) {
      const auto works = c10::fmap(transfers, [&](const Transfer& transfer) { return transfer(gloo); });
      for (const WorkPtr& work : works) work->wait();
    });
    return c10::make_intrusive<TransferWork>(end_of(stream_));
  }

  const c10::intrusive_ptr<Gloo> gloo_;
  const StreamId stream_ = new_stream("nccl");
  const std::shared_ptr<std::atomic<bool>> ended_ = std::make_shared<std::atomic<bool>>(false);
  Point last_;
  bool connected_ = false;
  bool in_group_ = false;
  std::vector<Transfer> group_;
};

// Adds to a process group that has Gloo for the CPU.
void add_nccl(const c10::intrusive_ptr<c10d::ProcessGroup>& carrier) {
  carrier->setBackend(at::kPrivateUse1, c10d::ProcessGroup::BackendType::NCCL,
                      c10::make_intrusive<Nccl>(carrier->getBackend(at::kCPU)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(emulated, library) {
  library.def("add_nccl", add_nccl);
  library.def("corrupt_all_gathers", [] { corrupts = true; });
  library.def("block_in_nccl", [] { blocks = true; });
  library.def("delay_all_to_alls", [](std::int64_t milliseconds) { all_to_all_delay_ms = milliseconds; });
}

}  // namespace emulated
