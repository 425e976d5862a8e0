#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "environments/store.h"

namespace cgx::environments {

// Work on a thread of its own, so that its owner can notice Ctrl-C, and can give up on it: torch's store
// waits for ever on a port that accepts a connection and then says nothing.
class Task {
 public:
  // The work's view of its task.
  class Context {
   public:
    void log(const std::string& line);

    // Throws once the owner has lost interest.
    void sleep(Duration duration);

    // If the work is still running after `patience`, and has not called this again, the owner gets the
    // refusal.
    void fail_after(Duration patience, const std::string& refusal);

   private:
    friend Task;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::vector<std::string> lines_;
    Clock::time_point limit_ = Clock::time_point::max();
    std::string refusal_;
    std::exception_ptr error_;
    bool done_ = false;
    bool abandoned_ = false;
  };

  // The work may outlive the task, so it must own all that it uses.
  explicit Task(std::function<void(Context&)> work);
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task();

  // Returns whether the work is done, or throws what it threw.
  bool wait(Duration patience);

  // The lines logged since the last call.
  std::vector<std::string> take_log();

 private:
  std::shared_ptr<Context> context_ = std::make_shared<Context>();
  std::thread thread_;
};

}  // namespace cgx::environments
