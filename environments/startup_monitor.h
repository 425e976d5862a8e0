#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/store.h"
#include "base/thread.h"

namespace cgx::environments {

// Names a rank that fails while the first cgx group is being made, when no group's monitor exists to do so.
//
// A thread of each rank writes heartbeats to the store and reads those of the next rank, so the store's load
// grows only linearly with the job. A rank that has an error, or finds its neighbour silent, posts a notice,
// which all read. If the store itself stops answering, the process that serves it is at fault.
//
// The store may hold what an earlier attempt has left, as torchrun's does after a restart. So whoever posts a
// notice keeps changing it for a moment, and only a notice that is seen to change is believed.
//
// The methods are for one thread. Each fault is a sentence that names the rank.
class StartupMonitor {
 public:
  struct Options {
    int rank = 0;
    int size = 1;
    std::string name;  // this rank's, as in "rank 2 (node1)"
    // Every rank's name, if all have just answered a roll call. Otherwise it is empty, and a rank that has
    // yet to come is only late.
    std::vector<std::string> present{};
    std::string store_owner;  // as in "rank 0 (node0)"
    std::string prefix{};     // of the keys
    Duration liveness_timeout{};
    std::function<std::shared_ptr<Store>()> connect;  // gives a connection that nobody else waits on
  };

  explicit StartupMonitor(Options options);
  ~StartupMonitor();

  // Must be called several times a second while this rank waits, as only that time counts against the store.
  std::optional<std::string> fault();

  // After an error of this rank's, such as a broken connection: the fault of another that explains it. May
  // take a few seconds.
  std::optional<std::string> explain_error();

  // Ends the heartbeats. After a fault, or with an error, first stays a moment to tell the others.
  void leave(const std::optional<std::string>& error);

 private:
  struct Shared;  // with the thread, which a frozen store may keep for ever
  class Heartbeats;

  std::string describe_lost_store() const;

  const Options options_;
  const std::shared_ptr<Shared> shared_;
  AbandonableThread thread_;
  Clock::time_point last_look_ = Clock::now();
};

}  // namespace cgx::environments
