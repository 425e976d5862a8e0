#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/text.h"
#include "ops/control/monitor.h"

namespace cgx::group {

// Runs a group's collectives one at a time, in the order of their calls and only once all ranks have agreed
// on them. So compressed and exact calls can be in flight together, and a barrier waits for all before it.
// A caller that waits for a task before the worker has got to it runs it instead, to save two changes of
// thread.
//
// A call with a `fold` is carried by its agreement. Its input is read when it is submitted, so any number of
// them travel at once, unless an earlier call has yet to write to that input.
class Worker {
 public:
  class Task {
   public:
    virtual ~Task() = default;
    virtual void run() = 0;
    // With null on success. Must not block.
    virtual void complete(std::exception_ptr error) = 0;
    // Whether the ranks are still in step after `run` has thrown this on all of them.
    virtual bool can_fail_cleanly(const std::exception& error) const = 0;

    // For a carried call: its input, and its result before `run`.
    virtual Blob read_values() { return {}; }
    Blob result;

    std::vector<std::span<const std::byte>> outputs;  // the memory that it may write to
  };

  explicit Worker(std::shared_ptr<control::Monitor> monitor)
      : monitor_(std::move(monitor)), thread_(&Worker::serve, this) {}
  ~Worker() { stop(); }

  // Returns the call's number. Throws control::Fault if the group is broken.
  std::uint64_t submit(control::Call call, std::chrono::milliseconds timeout, std::unique_ptr<Task> task);

  // For a running task that reads nothing but its outputs: the one after it, if all ranks have agreed on
  // that. Carried calls in between are run here and now, so that they hold nothing up.
  Task* upcoming();

  // Waits until that call is complete.
  void await(std::uint64_t call);

  // Waits until every task so far is complete.
  void drain();

  // Drains, and takes no more tasks.
  void stop();

 private:
  struct QueuedTask {
    control::Wait wait;
    std::unique_ptr<Task> task;
    bool is_carried = false;
    bool awaits_input = false;
    bool has_run = false;
  };

  void serve();
  void run_first(std::unique_lock<std::mutex>& lock);
  void execute(QueuedTask& entry);
  void run_once(QueuedTask& entry);
  bool will_write(const Task& later) const;

  const std::shared_ptr<control::Monitor> monitor_;
  mutable std::mutex mutex_;
  std::condition_variable submitted_;
  std::condition_variable completed_;
  std::deque<QueuedTask> queue_;  // the running task stays at its front
  bool running_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace cgx::group
