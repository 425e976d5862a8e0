#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <chrono>
#include <optional>

namespace cgx::strategy {

// The present point in a device's work. On a GPU it lies on the current stream, and the host runs ahead of
// it.
class Instant {
 public:
  explicit Instant(const at::Device& device) {
    if (device.is_cpu()) return;
    event_.emplace(device.type(), timing_flag());
    event_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  bool has_passed() const { return !event_ || event_->query(); }

  void wait() const {
    if (event_) event_->synchronize();
  }

  // Both must have passed.
  double seconds_until(const Instant& later) const {
    if (event_ && later.event_) return event_->elapsedTime(*later.event_) / 1000;
    return std::chrono::duration<double>(later.time_ - time_).count();
  }

 private:
  template <typename Flag = c10::EventFlag>
  static constexpr Flag timing_flag() {
    if constexpr (requires { Flag::TIMING; }) {
      return Flag::TIMING;
    } else {
      return Flag::BACKEND_DEFAULT;  // its name in older torch
    }
  }

  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
  std::optional<c10::Event> event_;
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
