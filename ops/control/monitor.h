#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "ops/control/agreement.h"
#include "ops/control/liveness.h"
#include "ops/control/mesh.h"
#include "ops/control/process.h"
#include "ops/control/transfers.h"

namespace cgx::control {

// The timeout for whatever waits under a Watch. Its own clock would run on while the job is suspended.
inline constexpr Duration kNeverTimesOut = std::chrono::days(24);

// Watches over one group: that its ranks make the same calls, that they are alive, and that no wait outlasts
// its timeout. The first fault that any member finds breaks the group for all, and for good.
//
// Every method is safe on any thread. The monitor's own thread never needs the GIL, so it keeps answering for
// a rank that is merely busy. It wakes only at its ticks; in between, whoever waits for the peers reads what
// they send.
class Monitor {
  struct Watched {
    Wait wait;
    Duration since;
    Duration next_log;
    std::function<void()> cancel;
    bool interrupted = false;
  };

  struct Blocked {
    Wait wait;
    bool is_caller;  // see Process
    bool reported = false;
  };

 public:
  struct Options {
    bool check_agreement = true;
    Duration liveness_timeout{};
  };

  // While it lives, the monitor holds a wait to its timeout and to the health of the peers that it needs.
  class Watch {
   public:
    // `cancel` is for a wait that `on_fault` does not reach. It runs under the monitor's lock.
    Watch(Monitor& monitor, Wait wait, std::function<void()> cancel = nullptr);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Monitor& monitor_;
    std::list<Watched>::iterator entry_;
  };

  // While it lives, this thread of the program does nothing but wait for a collective. See WaitForGraph.
  class Blocking {
   public:
    Blocking(Monitor& monitor, Wait wait);
    Blocking(const Blocking&) = delete;
    Blocking& operator=(const Blocking&) = delete;
    ~Blocking();

   private:
    Monitor& monitor_;
    std::list<Blocked>::iterator entry_;
  };

  Monitor(Membership membership, std::vector<Socket> sockets, std::shared_ptr<Process> process,
          Options options);
  ~Monitor() { leave(); }

  // `on_fault` must make every wait of the group throw. It runs once, on the monitor's thread.
  void start(std::function<void()> on_fault);

  // Says goodbye and stops. From then on the group counts as broken.
  void leave();

  const Membership& membership() const { return membership_; }
  bool checks_agreement() const { return options_.check_agreement; }

  // Tells the peers of this rank's next call, and returns its number. Throws Fault.
  std::uint64_t announce(Call call);

  // See TransferMatcher.
  void announce_send(const Transfer& transfer);
  void record_receive(const Transfer& transfer);
  void record_source(const Transfer& transfer, int source);

  bool is_agreed(std::uint64_t call);

  // Returns when every rank has made the same call. Throws Fault. Needs a Watch for its deadline.
  void await_agreement(const Wait& wait);

  // Finds out why a wait has thrown `error`. If every rank's did, as with an unsupported argument, the group
  // is still in step and this returns. Otherwise it throws Fault.
  void settle(const Wait& wait, const std::string& error);

  // Breaks the group because of an error on this rank.
  void raise(const std::string& cause);
  bool is_broken() const;
  void throw_if_broken(const std::string& call) const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  void run();
  std::optional<Cause> check_members(const std::vector<int>& ranks, bool failed);

  // These need the lock.
  template <typename Predicate>
  void listen_until(Lock& lock, const Deadline& deadline, Predicate done);
  bool has_agreed(std::uint64_t call) const;
  void end_waits();
  void wake_waiters();
  void catch_up();
  void serve(int peer);
  void receive(int peer, ControlMessage message);
  void tick();
  void send_heartbeats();
  void review(Watched& watched);
  void review(Blocked& blocked);
  void send_to_all(const ControlMessage& message);
  void break_group(const std::optional<Cause>& cause);
  void throw_if_broken(const Lock& lock, const std::string& call) const;

  const Membership membership_;
  const std::shared_ptr<Process> process_;
  const std::shared_ptr<CallOrder> order_;
  const Options options_;
  std::function<void()> on_fault_;

  mutable std::mutex mutex_;
  std::condition_variable alarm_;    // for the monitor's thread
  std::condition_variable changed_;  // for the waiters that are not the listener
  bool has_listener_ = false;
  Mesh mesh_;
  Agreement agreement_;
  TransferMatcher transfers_;
  Liveness liveness_;
  std::list<Watched> watched_;
  std::list<Blocked> blocked_;
  std::map<std::uint64_t, int> failures_;  // of a call, on how many peers
  std::uint64_t calls_ = 0;
  Duration now_{};
  Duration next_heartbeat_{};
  std::optional<Cause> fault_;
  bool leaving_ = false;
  std::thread thread_;
};

}  // namespace cgx::control
