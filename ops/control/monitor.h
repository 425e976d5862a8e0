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
#include "ops/control/bulletin.h"
#include "ops/control/gossip.h"
#include "ops/control/liveness.h"
#include "ops/control/mesh.h"
#include "ops/control/process.h"
#include "ops/control/transfers.h"
#include "ops/control/tree.h"

namespace cgx::control {

// The timeout for whatever waits under a Watch. Its own clock would run on while the job is suspended.
inline constexpr Duration kNeverTimesOut = std::chrono::days(24);

// Watches over one group: that its ranks make the same calls, that they are alive, and that no wait outlasts
// its timeout. The first fault that any member finds breaks the group for all, and for good.
//
// Every method is safe on any thread. The monitor's own thread never needs the GIL, so a rank that is merely
// busy keeps answering, and passes on what other ranks send through it.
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

  Monitor(Membership membership, Sockets sockets, std::shared_ptr<Process> process, Options options);
  ~Monitor() { leave(); }

  // `on_fault` must make every wait of the group throw. It runs once, on the monitor's thread.
  void start(std::function<void()> on_fault);

  // Says goodbye and stops. From then on the group counts as broken.
  void leave();

  const Membership& membership() const { return membership_; }
  const Directory& directory() const { return mesh_.directory(); }
  const Tree& tree() const { return tree_; }
  bool checks_agreement() const { return options_.check_agreement; }

  // Tells the peers of this rank's next call, and returns its number. Throws Fault.
  std::uint64_t announce(Call call);

  // For a call with a `fold`: the values that it was announced without, and the result once it is agreed.
  void contribute(std::uint64_t call, Blob values);
  Blob take_result(std::uint64_t call);

  // See Bulletin. A ballot is announced as a call, so ranks that cast theirs at different places are found.
  Bulletin::Ticket cast(Call call, Blob contents);
  Bulletin::Ticket post(std::string_view name, std::int64_t stage, std::optional<Blob> contents);
  void fill(const Bulletin::Ticket& ticket, Blob contents);
  bool has_replies(const Bulletin::Ticket& ticket) const;
  // Throws Fault. Needs a Watch for its deadline, and `wait` is for the call that ends the ticket's turn.
  Bulletin::Replies await_replies(const Bulletin::Ticket& ticket, const Wait& wait);

  // The global ranks of the members that have ended, or are frozen or cut off.
  std::vector<int> lost_ranks() const;

  // A death then breaks the group at once. Otherwise a call that the dead rank has made gets time to finish.
  void expect_all_to_live(bool expects);

  // See TransferMatcher.
  void announce_send(const Transfer& transfer);
  void record_receive(const Transfer& transfer);
  void record_source(const Transfer& transfer, int source);

  bool is_agreed(std::uint64_t call) const;

  // Returns when every rank has made the same call. Throws Fault. Needs a Watch for its deadline.
  void await_agreement(const Wait& wait);

  // Finds out why a wait has thrown `error`. If every rank's did, as with an unsupported argument, the group
  // is still in step and this returns. Otherwise it throws Fault.
  void settle(const Wait& wait, const std::string& error);

  // Breaks the group because of an error on this rank.
  void raise(const std::string& cause, FaultKind kind = FaultKind::kFailed);
  bool is_broken() const;
  void throw_if_broken(const std::string& call) const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  void run();
  std::optional<Cause> check_members(const std::vector<int>& ranks, bool failed);

  // These need the lock.
  void record_call(Call call);
  void publish_agreement();
  void end_waits();
  void catch_up();
  void serve(const std::vector<int>& descriptors);
  void handle(Mesh::Arrival arrival);
  void receive(int peer, ControlMessage message);
  void relay(int source, const ControlMessage& message);
  void learn(int source, const PresenceChanged& news);
  void follow(int member);
  void follow_all_if_tree_is_cut();
  void tick();
  void send_heartbeats();
  std::optional<Laggards> laggards_of(const Wait& wait) const;
  std::string describe_awaited(const Wait& wait) const;
  void review(Watched& watched);
  void review(Blocked& blocked);
  bool has_said_goodbye() const;
  void break_group(const std::optional<Cause>& cause);
  void throw_if_broken(const Lock& lock, const std::string& call) const;

  const Membership membership_;
  const Tree tree_;
  const std::shared_ptr<Process> process_;
  const std::shared_ptr<CallOrder> order_;
  const Options options_;
  std::function<void()> on_fault_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Mesh mesh_;
  Agreement agreement_;
  Bulletin bulletin_;
  TransferMatcher transfers_;
  Liveness liveness_;
  Gossip gossip_;
  std::map<int, Heartbeat> last_heartbeats_;  // to each peer
  std::list<Watched> watched_;
  std::list<Blocked> blocked_;
  std::map<std::uint64_t, int> failures_;  // of a call, on how many other ranks
  std::uint64_t calls_ = 0;
  std::uint64_t agreed_ = 0;  // see publish_agreement
  Duration now_{};
  Duration next_heartbeat_{};
  Duration next_dial_{};
  bool expects_all_to_live_ = false;
  std::optional<Cause> fault_;
  std::optional<Duration> left_;  // when this rank said goodbye
  std::thread thread_;
};

}  // namespace cgx::control
