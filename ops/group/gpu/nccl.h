#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <mutex>
#include <string>

#include "ops/c10d/versions.h"
#include "ops/group/operation.h"
#include "ops/group/pipelines.h"

namespace cgx::group {

// An all-to-all connects every channel to every peer, at about 12 MiB each, which is gigabytes with NVLink's.
inline constexpr std::int64_t kMostPipelineChannels = 4;

// A communicator: one of torch's NCCL backends, made when it is first needed. Until then there may be no
// driver.
class Nccl {
 public:
  struct Identity {
    std::string purpose;       // tells a group's communicators apart
    std::vector<int> members;  // their ranks in the group, in the communicator's order
    std::optional<std::int64_t> most_channels{};
  };

  Nccl(const GroupContext& context, c10::intrusive_ptr<c10d::Store> store, c10::Device device,
       Identity identity)
      : context_(context), store_(std::move(store)), device_(device), identity_(std::move(identity)) {}

  // The communicator's number for that rank of the group.
  int rank_of(int member) const;

  // For a call with that timeout. One thread at a time. The first use takes the GIL, and may wait for all
  // ranks.
  c10d::Backend& get(std::chrono::milliseconds timeout);

  // The rest are safe on any thread.

  // Throws if NCCL has met an error in the background.
  void check() const;
  // Ends its kernels. This waits until the GPU has no others.
  void abort() noexcept { end(&c10d::Backend::abort); }
  // Once its work is complete or aborted. May wait for the other ranks of this host to do the same.
  void close() noexcept { end(&c10d::Backend::shutdown); }

 private:
  c10::intrusive_ptr<c10d::Backend> make(std::chrono::milliseconds timeout) const;
  void end(void (c10d::Backend::*how)()) noexcept;

  const GroupContext& context_;
  const c10::intrusive_ptr<c10d::Store> store_;
  const c10::Device device_;
  const Identity identity_;

  mutable std::mutex mutex_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  bool ended_ = false;
};

template <typename Options>
Options on_current_stream() {
  Options options;
  versions::set_async(options, false);
  return options;
}

// What to do about an error that NCCL gave as it started.
std::string advice_on(const std::string& nccl_error);

}  // namespace cgx::group
