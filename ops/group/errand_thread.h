#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

namespace cgx::group {

// Runs jobs that may never return, one at a time, so that their caller can give up on them.
//
// When a connection closes, Gloo does not wake a collective whose message was half sent or half read. The
// thread is then left behind, with all that its job holds.
class ErrandThread {
 public:
  ~ErrandThread() {
    if (!thread_.joinable()) return;
    update([](State& state) { state.stopping = true; });
    thread_.join();
  }

  // Waits for `job`, which must own all that it uses, and throws what it throws.
  void run(std::function<void()> job) {
    State& state = *state_;
    std::unique_lock lock(state.mutex);
    if (state.aborted) throw std::runtime_error("Gloo was aborted");
    if (!thread_.joinable()) thread_ = std::thread(serve, state_);
    state.job = std::move(job);
    state.busy = true;
    state.changed.notify_all();
    state.changed.wait(lock, [&] { return !state.busy || state.aborted; });
    if (!state.changed.wait_for(lock, kTimeToReturn, [&] { return !state.busy; })) {
      state.stopping = true;
      thread_.detach();
      throw std::runtime_error("Gloo was aborted");
    }
    job = std::exchange(state.job, nullptr);  // to be destroyed after the lock is released
    if (state.error) std::rethrow_exception(std::exchange(state.error, nullptr));
  }

  // From any thread.
  void abort() {
    update([](State& state) { state.aborted = true; });
  }

 private:
  static constexpr std::chrono::seconds kTimeToReturn{1};

  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::function<void()> job;
    std::exception_ptr error;
    bool busy = false;
    bool aborted = false;
    bool stopping = false;
  };

  void update(void (*change)(State&)) {
    const std::scoped_lock lock(state_->mutex);
    change(*state_);
    state_->changed.notify_all();
  }

  static void serve(const std::shared_ptr<State>& state) {
    std::unique_lock lock(state->mutex);
    while (true) {
      state->changed.wait(lock, [&] { return state->busy || state->stopping; });
      if (state->stopping) return;
      lock.unlock();
      try {
        state->job();
      } catch (...) {
        state->error = std::current_exception();
      }
      lock.lock();
      state->busy = false;
      state->changed.notify_all();
    }
  }

  const std::shared_ptr<State> state_ = std::make_shared<State>();
  std::thread thread_;
};

}  // namespace cgx::group
