#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/deadline.h"
#include "base/variables.h"

namespace cgx::environments {

// The roll call has a thread of its own, so that Python's can notice Ctrl-C, and can give up on it: torch's
// store waits for ever on a port that accepts a connection and then says nothing. The two share this.
class Progress {
 public:
  // For the roll call's thread. All but `log` throw once the roll call has been abandoned.

  void log(const std::string& line) {
    const std::scoped_lock lock(mutex_);
    lines_.push_back(line);
  }

  // Begins a stage. If it outlasts `limit`, the roll call ends with the latest refusal that was given.
  void expect(Duration limit, const std::string& refusal = "") {
    throw_if_abandoned();
    const std::scoped_lock lock(mutex_);
    stage_ = Deadline(limit);
    if (!refusal.empty()) refusal_ = refusal;
  }

  template <typename Condition>
  bool poll(const Deadline& deadline, const Condition& is_done, const Backoff& backoff = {}) const {
    const auto is_done_or_abandoned = [&] {
      throw_if_abandoned();
      return is_done();
    };
    return poll_until(deadline, is_done_or_abandoned, backoff);
  }

  void sleep(Duration duration) const {
    poll(Deadline(duration), [] { return false; });
  }

  // For Python's thread.

  void abandon() { abandoned_ = true; }

  // Returns the lines logged since the last call. Throws a Refusal if the stage is overdue.
  std::vector<std::string> check() {
    const std::scoped_lock lock(mutex_);
    if (stage_.has_passed()) throw Refusal(refusal_);
    return std::exchange(lines_, {});
  }

 private:
  void throw_if_abandoned() const {
    if (abandoned_) throw std::runtime_error("the roll call was abandoned");
  }

  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;
  std::vector<std::string> lines_;
  Deadline stage_{Duration::max()};
  std::string refusal_;
};

}  // namespace cgx::environments
