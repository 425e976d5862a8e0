#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ops/collective/pipeline.h"
#include "ops/control/monitor.h"
#include "ops/group/route.h"

namespace cgx::group {

// What a group knows of itself, for its engines.
struct GroupContext {
  Config config;
  int world_size = 0;
  std::string nonce;  // the same on all members, and on no other group
  std::shared_ptr<control::Monitor> monitor;

  const control::Membership& membership() const { return monitor->membership(); }
  collective::Topology topology() const;
  collective::Schedule schedule(const Route& route) const;
};

// The pipelines that run over the host's transports, one for each route. Each is set up when it is first
// needed.
class Pipelines {
 public:
  using MakeDevice = std::function<std::shared_ptr<collective::Device>()>;

  // Both must outlive this object.
  Pipelines(const GroupContext& context, transport::Transport& gloo) : context_(context), gloo_(gloo) {}
  ~Pipelines();

  // On the worker, and at the same call on every rank. The device is made once the transports have started.
  collective::Pipeline& get(const Route& route, const MakeDevice& make_device);
  void abort() noexcept;

 private:
  struct Built {
    Route route;
    std::shared_ptr<collective::Device> device;
    std::unique_ptr<collective::Pipeline> pipeline;
  };

  transport::Transport& mpi();
  // Falls back on Gloo, with a warning. Sets `outbox` if it does not.
  transport::Transport& share_memory(std::size_t outbox_bytes, std::byte*& outbox);
  transport::Transport& keep(std::unique_ptr<transport::Transport> transport);

  const GroupContext& context_;
  transport::Transport& gloo_;

  std::mutex mutex_;  // for `abort`
  bool aborted_ = false;
  std::vector<std::unique_ptr<transport::Transport>> transports_;
  transport::Transport* mpi_ = nullptr;
  std::list<Built> built_;
};

// The cores that this process may run on.
int usable_cores();

// The ranks that share this rank's host, itself included.
std::vector<int> neighbours_in(const control::Membership& membership);

}  // namespace cgx::group
