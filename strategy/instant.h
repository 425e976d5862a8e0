#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <memory>

#include "ops/backend/cuda/marker.h"

namespace cgx::strategy {

// The present point in a device's work. On a GPU it lies on the current stream, and the host runs ahead of
// it.
class Instant {
 public:
  explicit Instant(const at::Device& device) {
    if (device.is_cpu()) return;
    marker_ =
        std::make_unique<backend::Marker>(backend::current_stream(device), backend::Marker::Timing::kOn);
  }

  bool has_passed() const { return !marker_ || marker_->is_reached(); }

  // A fault ends this too, as it frees the stream.
  void wait() const {
    if (marker_) marker_->await([] {});
  }

  // Both must have passed.
  double seconds_until(const Instant& later) const {
    if (marker_ && later.marker_) return marker_->seconds_until(*later.marker_);
    return std::chrono::duration<double>(later.time_ - time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
  std::unique_ptr<backend::Marker> marker_;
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
