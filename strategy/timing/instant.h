#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <memory>

#include "ops/group/gpu/stream_event.h"

namespace cgx::strategy {

// The present point in a device's work. On a GPU it lies on the current stream, and the host runs ahead of
// it.
class Instant {
 public:
  explicit Instant(const at::Device& device) {
    if (device.is_cpu()) return;
    event_ =
        std::make_unique<group::StreamEvent>(group::current_stream(device), group::StreamEvent::Timing::kOn);
  }

  bool has_passed() const { return !event_ || event_->is_reached(); }

  // A fault ends this too, as it frees the stream.
  void wait() const {
    if (event_) event_->await([] {});
  }

  // Both must have passed.
  double seconds_until(const Instant& later) const {
    if (event_ && later.event_) return event_->seconds_until(*later.event_);
    return std::chrono::duration<double>(later.time_ - time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
  std::unique_ptr<group::StreamEvent> event_;
};

// A few numbers on their way to the host.
class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& tensor)
      : values_(tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/true)), copied_(tensor.device()) {}

  bool has_arrived() const { return copied_.has_passed(); }

  const at::Tensor& wait() const {
    copied_.wait();
    return values_;
  }

 private:
  at::Tensor values_;
  Instant copied_;
};

}  // namespace cgx::strategy
