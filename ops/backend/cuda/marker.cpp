#include "ops/backend/cuda/marker.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <tuple>

namespace cgx::backend {
namespace {

template <typename Flag = c10::EventFlag>
constexpr Flag flag_for(Marker::Timing timing) {
  if (timing == Marker::Timing::kOff) return Flag::PYTORCH_DEFAULT;
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;  // its name in older torch
  }
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream side_stream(c10::Device device) {
  const c10::DeviceGuard guard(device);
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
}

Marker::Marker(c10::Stream stream, Timing timing)
    : device_(stream.device()), event_(std::make_unique<c10::Event>(stream.device_type(), flag_for(timing))) {
  const c10::DeviceGuard guard(device_);
  event_->record(stream);
}

Marker::~Marker() {
  try {
    const c10::DeviceGuard guard(device_);
    event_.reset();
  } catch (const std::exception&) {
    std::ignore = event_.release();  // CUDA has ended, or this is a forked child
  }
}

void Marker::hold_back(c10::Stream stream) const {
  const c10::DeviceGuard guard(device_);
  event_->block(stream);
}

bool Marker::is_reached() const {
  const c10::DeviceGuard guard(device_);
  return event_->query();
}

double Marker::seconds_until(const Marker& later) const {
  const c10::DeviceGuard guard(device_);
  return event_->elapsedTime(*later.event_) / 1000;
}

void Marker::await(const std::function<void()>& check) const {
  constexpr std::chrono::microseconds kLongestPause(500);
  for (std::chrono::microseconds pause(20); !is_reached(); pause = std::min(2 * pause, kLongestPause)) {
    check();
    std::this_thread::sleep_for(pause);
  }
  check();  // an aborted kernel ends too
}

}  // namespace cgx::backend
