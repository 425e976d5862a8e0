#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <memory>
#include <vector>

#include "ops/c10d/tensor_lists.h"
#include "ops/c10d/versions.h"
#include "ops/group/description.h"
#include "ops/group/group.h"

namespace cgx::adapter {

// c10d's wide interface, adapted in one place. Each collective is checked, described so that the ranks can
// compare their calls, and handed to the group with a function that issues it on an inner backend.
//
// Where torch has renamed a method, the old name is overridden; the new one forwards to it.
class Backend final : public c10d::Backend {
 public:
  Backend(std::shared_ptr<group::Group> group, std::chrono::milliseconds timeout);

  const std::string getBackendName() const override { return "cgx"; }  // NOLINT(*-const-return-type)
  c10::intrusive_ptr<Options> getBackendOptions() CGX_OVERRIDE_FROM_2_9 { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) CGX_OVERRIDE_FROM_2_9;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return group_->calls(); }
  void enableCollectivesTiming() override {}
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  bool supportsSplitting() const override;
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) CGX_OVERRIDE_FROM_2_9;

  bool supportsCoalescing() const override;
  void startCoalescing() override { group_->start_batch(); }
  WorkPtr endCoalescing() override { return group_->end_batch(); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#ifdef C10D_BACKEND_HAS_RECONFIGURE  // came in the same release
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;

  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;

 private:
  // `issue` gets the inner backend, the staging for its tensors, and the options as it should have them.
  template <typename CallOptions, typename Issue>
  WorkPtr run(control::Call call, c10d::OpType type, Tensors inputs, const Tensors& outputs,
              const CallOptions& options, Issue issue);
  int global_rank_of(const char* role, std::int64_t rank) const;
  group::Argument describe_rank(const char* role, std::int64_t rank) const;
  void check_transfer(const char* call, const Tensors& read, const Tensors& written, int peer, int tag) const;
  std::vector<std::int64_t> counts_of(const at::Tensor& tensor,
                                      const std::vector<std::int64_t>& splits) const;

  const std::shared_ptr<group::Group> group_;
  const c10::intrusive_ptr<Options> options_;
};

}  // namespace cgx::adapter
