#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <mutex>

#include "ops/transport/transport.h"

namespace cgx::transport {

// Carries messages as the sends and receives of torch's Gloo backend.
class Gloo final : public Transport {
 public:
  Gloo(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout)
      : gloo_(std::move(gloo)), timeout_(timeout) {}

  // The user's own sends go through the same backend, and must keep clear of these.
  static constexpr int kFirstTag = 0x7c670000;
  static constexpr int kLastTag = kFirstTag + kChannels;

  std::unique_ptr<Channel> open(int number) override;

  // Closes the backend's connections, which also ends its collectives and the user's sends and receives.
  void abort() noexcept override;

 private:
  class GlooChannel;

  void wait_for(c10::intrusive_ptr<c10d::Work> work);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  const std::chrono::milliseconds timeout_;  // of each wait
  std::mutex mutex_;                         // for `abort`
  bool aborted_ = false;
  c10::intrusive_ptr<c10d::Work> awaited_;
};

}  // namespace cgx::transport
