#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace cgx::group {

// Threads that complete futures. A future's callbacks wait for the GIL, and some (PowerSGD's) start another
// collective and wait for it, so they cannot run on the worker or behind one another.
class CallbackPool {
 public:
  ~CallbackPool() { stop(); }

  void run(std::function<void()> job);

  // Finishes the jobs, also those that come meanwhile, and joins the threads. Later jobs are still run.
  void stop();

 private:
  static constexpr std::size_t kMostThreads = 64;

  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::thread> threads_;  // not yet joined
  std::size_t serving_ = 0;           // the threads that will look for another job
  std::size_t busy_ = 0;
  bool stopping_ = false;
};

}  // namespace cgx::group
