#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "ops/group/gpu/gpu_device.h"
#include "ops/group/gpu/nccl.h"
#include "ops/group/gpu/nccl_transport.h"
#include "ops/group/gpu/stream_event.h"
#include "ops/group/gpu/transfer_watch.h"
#include "ops/group/host_engine.h"

namespace cgx::group {

// Queues collectives on a side stream, and returns without waiting for the GPU or for another rank.
//
// NCCL deadlocks unless all ranks launch in one order, across all their communicators. So the thread that
// makes a call launches it, and that order is the program's. The worker only follows: for each call it waits,
// under the monitor's watch, until the ranks have agreed and the stream has got there. A barrier comes after
// that.
//
// The pipeline has a communicator to itself, as its messages would otherwise be matched with the user's.
// Both are used in the order of the side stream, never at once.
class NcclEngine {
 public:
  NcclEngine(const GroupContext& context, const c10::intrusive_ptr<c10d::Store>& store, HostEngine& host,
             c10::Device device);

  WorkPtr run(const Operation& operation);

  // These go on NCCL's own streams, as they must not hold up the collectives.
  WorkPtr transfer(const std::vector<Operation>& transfers, bool as_one_group);

  void abort() noexcept;
  void finish() { transfers_.finish(); }
  void close() noexcept;

 private:
  // Called with the side stream current.
  struct Steps {
    std::function<void()> connect;  // empty, if that has been done
    std::function<void()> queue;
    bool can_fail_cleanly = false;
  };

  WorkPtr run_pipeline(const Operation& operation);
  WorkPtr launch(const Operation& operation, const Steps& steps);
  void lend_to_side_stream(const Operation& operation) const;
  void connect(const std::function<void()>& step) const;
  void await(const StreamEvent& end, const std::string& call) const;

  const GroupContext& context_;
  HostEngine& host_;
  const c10::Device device_;
  const c10::Stream stream_;
  Nccl exact_;
  Nccl compressed_;
  TransferWatch transfers_;

  std::timed_mutex launching_;  // NCCL takes one thread at a time
  bool exact_is_connected_ = false;
  GpuDevice gpu_;
  std::unique_ptr<NcclTransport> transport_;
  std::unique_ptr<collective::Pipeline> pipeline_;
  std::atomic<bool> in_use_ = false;
};

}  // namespace cgx::group
