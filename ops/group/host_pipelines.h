#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ops/collective/pipeline.h"
#include "ops/control/monitor.h"
#include "ops/group/config.h"

namespace cgx::group {

// Chooses the topology and transports for tensors on the CPU, and sets each up when it is first needed.
class HostPipelines {
 public:
  struct Setting {
    Config config;
    int world_size = 0;
    std::string nonce;
  };

  // The other arguments must outlive this object.
  HostPipelines(Setting setting, const control::Monitor& monitor, transport::Transport& gloo,
                collective::Device& device)
      : setting_(std::move(setting)), monitor_(monitor), gloo_(gloo), device_(device) {}
  ~HostPipelines();

  // On the worker, and at the same call on every rank.
  collective::Pipeline& get(bool over_mpi);

  void abort() noexcept;

 private:
  std::unique_ptr<collective::Pipeline> build(bool over_mpi);
  transport::Transport& mpi();
  // Falls back on Gloo, with a warning. Sets `outbox` if it does not.
  transport::Transport& share_memory(const std::vector<int>& ranks, std::size_t outbox_bytes,
                                     std::byte*& outbox);
  transport::Transport& keep(std::unique_ptr<transport::Transport> transport);

  const Setting setting_;
  const control::Monitor& monitor_;
  transport::Transport& gloo_;
  collective::Device& device_;

  std::mutex mutex_;  // for `abort`
  bool aborted_ = false;
  std::vector<std::unique_ptr<transport::Transport>> transports_;
  transport::Transport* mpi_ = nullptr;
  std::array<std::unique_ptr<collective::Pipeline>, 2> pipelines_;
};

// The cores that this process may run on.
int usable_cores();

// The ranks that share this rank's host, itself included.
std::vector<int> neighbours_in(const control::Membership& membership);

}  // namespace cgx::group
