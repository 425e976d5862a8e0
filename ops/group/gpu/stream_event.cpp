#include "ops/group/gpu/stream_event.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <tuple>

#include "base/deadline.h"
#include "ops/group/gpu/kernel.h"

namespace cgx::group {
namespace {

template <typename Flag = c10::EventFlag>
constexpr Flag flag_for(StreamEvent::Timing timing) {
  if (timing == StreamEvent::Timing::kOff) return Flag::PYTORCH_DEFAULT;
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

void detour(c10::Stream stream, const std::function<void()>& steps) {
  const c10::Stream current = current_stream(stream.device());
  const StreamEvent before(current);
  before.hold_back(stream);
  const c10::StreamGuard guard(stream);
  steps();
  const StreamEvent after(stream);
  after.hold_back(current);
}

StreamEvent::StreamEvent(c10::Stream stream, Timing timing)
    : device_(stream.device()), event_(std::make_unique<c10::Event>(stream.device_type(), flag_for(timing))) {
  const c10::DeviceGuard guard(device_);
  event_->record(stream);
}

StreamEvent::~StreamEvent() {
  try {
    const c10::DeviceGuard guard(device_);
    event_.reset();
  } catch (const std::exception&) {
    std::ignore = event_.release();  // CUDA has ended, or this is a forked child
  }
}

void StreamEvent::hold_back(c10::Stream stream) const {
  const c10::DeviceGuard guard(device_);
  event_->block(stream);
}

bool StreamEvent::is_reached() const {
  const c10::DeviceGuard guard(device_);
  bool reached = false;
  driver_for(device_.type()).beside_captures([&] { reached = event_->query(); });
  return reached;
}

double StreamEvent::seconds_until(const StreamEvent& later) const {
  const c10::DeviceGuard guard(device_);
  return event_->elapsedTime(*later.event_) / 1000;
}

void StreamEvent::await(const std::function<void()>& check) const {
  using std::chrono::microseconds;
  const auto is_over = [&] {
    check();
    return is_reached();
  };
  poll_until(Deadline(Duration::max()), is_over, {1, microseconds(20), microseconds(500)});
  check();  // an aborted kernel ends too
}

}  // namespace cgx::group
