#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ops/group/batch_work.h"
#include "ops/group/pipelines.h"

namespace cgx::group {

class GpuEngine;
class HostEngine;

// How to reduce one tensor with our own all-reduce.
struct Compression {
  std::vector<collective::Parameter> parameters;
  bool average = false;
  std::uint64_t seed = 0;
  bool asks_for_mpi = false;
};

// One process group: it routes each call, and hands it to the engine for the tensors' device.
//
// Every method is safe on any thread, and none may be called with the GIL held. Errors are torch's.
class Group {
 public:
  Group(GroupContext context, std::chrono::milliseconds timeout, c10::intrusive_ptr<c10d::Store> store,
        c10::intrusive_ptr<c10d::Backend> gloo);
  ~Group() { shut_down(); }

  const control::Membership& membership() const { return context_.membership(); }
  bool checks_agreement() const { return context_.config.check_agreement; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  const std::shared_ptr<control::Monitor>& monitor() const { return context_.monitor; }
  std::uint64_t calls() const { return calls_; }
  bool is_broken() const { return context_.monitor->is_broken(); }

  // An exact collective, and a send or a receive.
  WorkPtr run(Operation operation);
  WorkPtr transfer(Operation operation);
  void monitored_barrier(c10d::BarrierOptions options, bool wait_all_ranks);

  // For any op and dtype. A small one on the CPU is carried by its agreement, and needs no other message.
  WorkPtr all_reduce_exactly(const Tensors& tensors, const c10d::AllreduceOptions& options);

  // For tensors that pass `can_compress`.
  WorkPtr all_reduce(const at::Tensor& tensor, Compression compression,
                     std::chrono::milliseconds timeout = c10d::kUnsetTimeout);
  // The same by a route of the caller's choice, which must be pipelined.
  WorkPtr all_reduce_by(const Route& route, const at::Tensor& tensor, Compression compression,
                        std::chrono::milliseconds timeout = c10d::kUnsetTimeout);
  static bool can_compress(const at::Tensor& tensor);
  static codec::Dtype dtype_of(const at::Tensor& tensor);

  // The route of such calls on that device. The first that depends on NVLink is a collective, which finds
  // out.
  Route route_for(Traffic::Class what, const at::Device& device, bool asks_for_mpi = false);
  bool has_found_nvlink();

  // For a call that has no step to derive a seed from. The seeds are the same on every rank and in every run,
  // and a call that is refused uses none.
  WorkPtr all_reduce_with_next_seed(const at::Tensor& tensor, Compression compression);

  // The calls in between are waited for as one.
  void start_batch();
  WorkPtr end_batch();

  // A GPU's results can be read before their call is known to have succeeded. This waits until that is known
  // of all so far, and throws if the group is broken. It is no collective, and does nothing without a GPU.
  void confirm_gpu_results(const std::string& purpose) const;

  // Starts MPI now, so that a job that cannot use it is refused before it trains. All ranks must call this.
  void start_mpi() const;

  // Fails all pending and later calls, here and on the other ranks.
  void abort(const std::string& cause) { context_.monitor->raise(cause); }

  // Waits for the pending calls, says goodbye and frees everything. May be repeated.
  void shut_down();

 private:
  std::optional<CarriedValues> if_small(std::optional<CarriedValues> values) const;
  Operation pipelined(const Route& route, const at::Tensor& tensor, Compression compression,
                      std::chrono::milliseconds timeout) const;
  WorkPtr dispatch(Operation operation);
  std::shared_ptr<HostEngine> host_engine(const std::string& call) const;
  std::shared_ptr<GpuEngine> gpu_engine(const at::Device& device, const std::string& call);
  std::shared_ptr<GpuEngine> gpu_engine_if_any() const;
  c10::intrusive_ptr<BatchWork> open_batch() const;
  WorkPtr add_to_batch(WorkPtr work) const;

  const GroupContext context_;
  const bool one_host_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<std::uint64_t> seeds_ = 0;

  std::mutex nvlink_mutex_;
  std::optional<NvLink> nvlink_;

  std::once_flag shutting_down_;
  mutable std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;    // null after shutting down
  std::shared_ptr<HostEngine> host_engine_;  // likewise
  std::shared_ptr<GpuEngine> gpu_engine_;    // from the first tensor on a GPU
  c10::intrusive_ptr<BatchWork> batch_;
};

}  // namespace cgx::group
