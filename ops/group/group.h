#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ops/control/handshake.h"
#include "ops/control/monitor.h"
#include "ops/group/batch_work.h"
#include "ops/group/config.h"
#include "ops/group/engine.h"
#include "ops/group/gpu/context.h"

namespace cgx::group {

class GpuEngine;
class HostEngine;

// How to reduce one tensor with the pipeline.
struct Compression {
  std::vector<collective::Parameter> parameters;
  bool average = false;
  std::uint64_t seed = 0;
  bool over_mpi = false;
};

// One process group: its monitor and its engines. Every method is safe on any thread, and none may be called
// with the GIL held. Errors are torch's.
class Group {
 public:
  struct Setting {
    Config config;
    int world_size = 0;
    std::chrono::milliseconds timeout{};
  };

  Group(control::Connections connections, const Setting& setting, c10::intrusive_ptr<c10d::Store> store,
        c10::intrusive_ptr<c10d::Backend> gloo, std::shared_ptr<control::Process> process);
  ~Group();

  const control::Membership& membership() const { return monitor_->membership(); }
  const Config& config() const { return setting_.config; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  std::uint64_t calls() const { return calls_; }
  bool is_broken() const { return monitor_->is_broken(); }

  WorkPtr run(Operation operation);
  WorkPtr run_with(int peer, Operation operation);
  void monitored_barrier(c10d::BarrierOptions options, bool wait_all_ranks);

  // A GPU's results can be read before their call is known to have succeeded. This waits until that is known
  // of all so far, and throws if the group is broken. It is no collective, and does nothing without a GPU.
  void confirm_gpu_results(const std::string& purpose) const;

  // The calls in between are waited for as one. Sends and receives on a GPU start together, at the end.
  void start_batch();
  WorkPtr end_batch();

  // For any op and dtype.
  WorkPtr all_reduce_exactly(const std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options);

  // For tensors that pass `can_compress`.
  WorkPtr all_reduce(const at::Tensor& tensor, Compression compression,
                     std::chrono::milliseconds timeout = c10d::kUnsetTimeout);
  static bool can_compress(const at::Tensor& tensor);
  static codec::Dtype dtype_of(const at::Tensor& tensor);

  // A group on one host does not, if it is told to keep the traffic within hosts exact.
  bool compresses() const { return !one_host_ || config().compress_within_host.value_or(true); }

  // A seed for a call that has no step to derive one from. The same on every rank, and in every run.
  std::uint64_t next_seed();

  // Starts MPI now, so that a job that cannot use it is refused before it trains. All ranks must call this.
  void start_mpi() const;

  // Fails all pending and later calls, here and on the other ranks.
  void abort(const std::string& cause) { monitor_->raise(cause); }

  // Waits for the pending calls, says goodbye and frees everything. May be repeated.
  void shut_down();

 private:
  struct Batch {
    c10::intrusive_ptr<BatchWork> work;
    std::vector<WorkPtr> started{};
    std::vector<Transfer> transfers{};
  };

  std::shared_ptr<HostEngine> host_engine(const std::string& call) const;
  std::shared_ptr<GpuEngine> gpu_engine(const at::Device& device, const std::string& call);
  std::shared_ptr<GpuEngine> gpu_engine_if_any() const;
  std::shared_ptr<Engine> engine_for(const at::Device& device, const std::string& call);
  WorkPtr add_to_batch(WorkPtr work);
  std::chrono::milliseconds or_default(std::chrono::milliseconds timeout) const;

  const Setting setting_;
  const std::shared_ptr<control::Monitor> monitor_;
  const bool one_host_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<std::uint64_t> seeds_ = 0;

  std::once_flag shutting_down_;
  mutable std::mutex mutex_;
  std::shared_ptr<HostEngine> host_engine_;  // null after shutting down
  std::unique_ptr<GpuContext> gpu_context_;  // likewise
  std::shared_ptr<GpuEngine> gpu_engine_;    // from the first tensor on a GPU
  std::unique_ptr<Batch> batch_;
};

}  // namespace cgx::group
