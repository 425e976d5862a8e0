#pragma once

#include <memory>

namespace cgx::group {

// Is told when a thread waits for a call of any group. On a GPU it is the thread's stream that waits.
class WaitObserver {
 public:
  virtual ~WaitObserver() = default;
  virtual void begin_wait() = 0;
  virtual void end_wait() noexcept = 0;

  static std::weak_ptr<WaitObserver>& of_this_thread() {
    thread_local std::weak_ptr<WaitObserver> observer;
    return observer;
  }
};

// Lives for as long as a wait lasts.
class ObservedWait {
 public:
  ObservedWait() {
    if (observer_) observer_->begin_wait();
  }
  ObservedWait(const ObservedWait&) = delete;
  ObservedWait& operator=(const ObservedWait&) = delete;
  ~ObservedWait() {
    if (observer_) observer_->end_wait();
  }

 private:
  const std::shared_ptr<WaitObserver> observer_ = WaitObserver::of_this_thread().lock();
};

}  // namespace cgx::group
