#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

namespace cgx {

// Runs jobs that may never return, one at a time and all on one thread, so that their caller can give up on
// them. Gloo, torch's store and MPI_Init all have waits that nothing can end. The thread of a job that is
// stuck is left behind, so a job must own all that it uses.
class AbandonableThread {
 public:
  AbandonableThread();
  ~AbandonableThread();

  // The job before must be done. Throws after `abort`.
  void start(std::function<void()> job);

  // Returns whether the latest job is done, or throws what it threw.
  bool wait(std::chrono::milliseconds timeout) const;

  // Starts a job, waits for it and destroys it. After `abort`, waits only a moment longer and then throws.
  void run(std::function<void()> job);

  // From any thread.
  void abort();

 private:
  struct Mailbox;  // shared with the thread

  const std::shared_ptr<Mailbox> mailbox_;
  std::thread thread_;
};

}  // namespace cgx
