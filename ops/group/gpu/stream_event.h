#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>

namespace cgx::group {

c10::Stream current_stream(c10::Device device);

// One of torch's pool, with high priority so that the backward pass does not starve it.
c10::Stream side_stream(c10::Device device);

// Queues `steps` on `stream`, in the place that they would have had on the current one.
void detour(c10::Stream stream, const std::function<void()>& steps);

// The point that a stream's queue had reached when this was made.
//
// Safe on any thread. A new thread's current GPU is number 0, and an event that is used there without a guard
// would make a context on it.
class StreamEvent {
 public:
  enum class Timing : bool { kOff, kOn };

  explicit StreamEvent(c10::Stream stream, Timing timing = Timing::kOff);
  StreamEvent(const StreamEvent&) = delete;
  StreamEvent& operator=(const StreamEvent&) = delete;
  ~StreamEvent();

  c10::Device device() const { return device_; }

  // What is queued on `stream` from now on runs after this point. The host does not wait.
  void hold_back(c10::Stream stream) const;

  bool is_reached() const;

  // Both must have timing, and have been reached.
  double seconds_until(const StreamEvent& later) const;

  // The host waits, until `check` throws. CUDA's own wait would spin on a core and could not be ended.
  void await(const std::function<void()>& check) const;

 private:
  const c10::Device device_;
  std::unique_ptr<c10::Event> event_;
};

using StreamEventPtr = std::shared_ptr<const StreamEvent>;

}  // namespace cgx::group
