#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "ops/group/gpu/gpu_device.h"
#include "ops/group/gpu/nccl.h"
#include "ops/group/gpu/nccl_transport.h"
#include "ops/group/gpu/stream_event.h"
#include "ops/group/host_engine.h"

namespace cgx::group {

// Queues collectives on a side stream, and returns without waiting for the GPU or for another rank.
//
// NCCL deadlocks unless all ranks launch in one order, across all their communicators. So the thread that
// makes a call launches it, and that order is the program's. The worker only follows: for each call it waits,
// under the monitor's watch, until the ranks have agreed and the stream has got there. A barrier comes after
// that.
//
// Exact calls have one communicator. The pipeline has its own, as its messages could otherwise be matched
// with the user's: one for each level if the hosts are of one size, and else one in all. They are used in the
// order of the side stream, never at once. Other groups have other streams: see order_nccl_launches.
class NcclEngine {
 public:
  NcclEngine(const GroupContext& context, const c10::intrusive_ptr<c10d::Store>& store, HostEngine& host,
             c10::Device device);

  WorkPtr run(const Operation& operation);
  // These go on NCCL's own streams, as they must not hold up the collectives.
  WorkPtr transfer(const std::vector<Operation>& transfers, bool as_one_group);

  void abort() noexcept;
  void finish() { watchers_.stop(); }
  void close() noexcept;

 private:
  // These are called with the side stream current.
  void connect_exact(const Operation& operation);
  void queue_exact(const Operation& operation);
  void queue_pipeline(const Operation& operation);
  void start_up(const std::function<void()>& step) const;

  void watch(c10d::Work& work, const control::Wait& wait) const;
  void await(const StreamEvent& end, const std::string& call) const;

  const GroupContext& context_;
  HostEngine& host_;
  const c10::Device device_;
  const c10::Stream stream_;
  std::list<Nccl> communicators_;  // the exact one, and then the pipeline's from the inner level to the outer
  CallbackPool watchers_;

  std::timed_mutex launching_;  // NCCL takes one thread at a time
  std::set<std::uint64_t> kinds_launched_;
  bool exact_is_connected_ = false;
  GpuDevice gpu_;
  std::list<NcclTransport> transports_;
  std::unique_ptr<collective::Pipeline> pipeline_;
  std::atomic<bool> in_use_ = false;
};

}  // namespace cgx::group
