#include "ops/control/monitor.h"

#include <algorithm>

#include "base/log.h"
#include "base/record.h"
#include "ops/control/interrupts.h"

namespace cgx::control {
namespace {

using namespace std::chrono_literals;

// The monitor's clock advances by one tick however long it has been since the last. So a job that was
// suspended as a whole, or starved of CPU, does not take the gap for its peers' silence.
constexpr Duration kTick = 200ms;

// How long a failed call waits to learn the cause from its peers.
constexpr Duration kTimeToSettle = 3s;

// Peers that send as fast as we read must not keep us from the rest.
constexpr int kMostReadsInARow = 256;

}  // namespace

Monitor::Watch::Watch(Monitor& monitor, Wait wait, std::function<void()> cancel) : monitor_(monitor) {
  const Lock lock(monitor.mutex_);
  if (monitor.fault_ && cancel) cancel();
  // The clock is up to a tick behind, and a timeout must not come early.
  const Duration since = monitor.now_ + kTick;
  entry_ = monitor.watched_.insert(
      monitor.watched_.end(),
      {std::move(wait), since, monitor.options_.liveness_timeout / 2, std::move(cancel)});
}

Monitor::Watch::~Watch() {
  const Lock lock(monitor_.mutex_);
  monitor_.watched_.erase(entry_);
}

Monitor::Blocking::Blocking(Monitor& monitor, Wait wait) : monitor_(monitor) {
  const Lock lock(monitor.mutex_);
  entry_ = monitor.blocked_.insert(monitor.blocked_.end(), {std::move(wait), monitor.process_->is_caller()});
}

Monitor::Blocking::~Blocking() {
  const Lock lock(monitor_.mutex_);
  if (entry_->reported) monitor_.process_->waits().stop_waiting();
  monitor_.blocked_.erase(entry_);
}

Monitor::Monitor(Membership membership, std::vector<Socket> sockets, std::shared_ptr<Process> process,
                 Options options)
    : membership_(std::move(membership)),
      process_(std::move(process)),
      order_(process_->order_for(membership_)),
      options_(options),
      mesh_(std::move(sockets)),
      agreement_(membership_, *order_),
      transfers_(membership_),
      liveness_(membership_, options.liveness_timeout, options.check_agreement) {
  process_->waits().set_time_to_confirm(options.liveness_timeout / 4);
}

void Monitor::start(std::function<void()> on_fault) {
  on_fault_ = std::move(on_fault);
  thread_ = std::thread(&Monitor::run, this);
  if (membership_.is_default) process_->set_member_check(std::bind_front(&Monitor::check_members, this));
}

void Monitor::leave() {
  {
    const Lock lock(mutex_);
    if (std::exchange(leaving_, true)) return;
    const auto faults = process_->faults();
    send_to_all(Goodbye{calls_, faults.empty() ? "" : faults[0].second.text});
  }
  if (membership_.is_default) process_->set_member_check(nullptr);
  alarm_.notify_one();
  if (thread_.joinable()) thread_.join();
  const Lock lock(mutex_);
  for (int peer = 0; peer < membership_.size(); ++peer) mesh_.close(peer);
  if (!fault_) fault_ = {FaultKind::kLeft, "the group has been destroyed"};
  end_waits();
}

std::uint64_t Monitor::announce(Call call) {
  const Lock lock(mutex_);
  throw_if_broken(lock, call.text);
  ++calls_;
  process_->note_call();
  if (options_.check_agreement) {
    const std::uint64_t position =
        process_->has_several_callers() ? CallOrder::kUnordered : order_->record(call.signature);
    for (int peer = 0; peer < membership_.size(); ++peer) {
      mesh_.send(peer, CallMade{calls_, position, call.signature, call.fingerprint,
                                call.sent.empty() ? 0 : call.sent[peer],
                                call.expected.empty() ? 0 : call.expected[peer], call.text});
    }
    break_group(agreement_.record_own(std::move(call), position));
  }
  break_group(liveness_.check_departures(calls_));
  return calls_;
}

void Monitor::announce_send(const Transfer& transfer) {
  const Lock lock(mutex_);
  mesh_.send(transfer.peer, SendBegun{transfer.tag, transfer.contents});
}

void Monitor::record_receive(const Transfer& transfer) {
  const Lock lock(mutex_);
  transfers_.record_receive(transfer);
}

void Monitor::record_source(const Transfer& transfer, int source) {
  const Lock lock(mutex_);
  transfers_.record_source(transfer, source);
}

bool Monitor::has_agreed(std::uint64_t call) const {
  return !options_.check_agreement || agreement_.agreed() >= call;
}

bool Monitor::is_agreed(std::uint64_t call) {
  const Lock lock(mutex_);
  if (!has_agreed(call)) catch_up();
  return has_agreed(call);
}

// One waiter at a time reads the sockets itself, which saves it a change of thread.
template <typename Predicate>
void Monitor::listen_until(Lock& lock, const Deadline& deadline, Predicate done) {
  while (!fault_ && !done() && !deadline.has_passed()) {
    if (has_listener_) {
      changed_.wait_for(lock, kTick);
      continue;
    }
    has_listener_ = true;
    lock.unlock();
    const std::vector<int> ready = mesh_.wait(kTick);
    lock.lock();
    has_listener_ = false;
    for (const int peer : ready) serve(peer);
    changed_.notify_all();
  }
}

void Monitor::await_agreement(const Wait& wait) {
  Lock lock(mutex_);
  listen_until(lock, Deadline(Duration::max()), [&] { return has_agreed(wait.call); });
  throw_if_broken(lock, wait.text);
}

void Monitor::settle(const Wait& wait, const std::string& error) {
  Lock lock(mutex_);
  if (wait.call != 0) send_to_all(CallFailed{wait.call});
  const auto failed_everywhere = [&] {
    return wait.call != 0 && failures_[wait.call] == membership_.size() - 1;
  };
  listen_until(lock, Deadline(kTimeToSettle), [&] { return failed_everywhere() || liveness_.explain(wait); });
  if (!fault_ && failed_everywhere()) {
    failures_.erase(wait.call);
    return;
  }
  const std::string failure =
      wait.text + " failed on " + membership_.describe(membership_.rank) + ": " + error;
  break_group(liveness_.explain(wait).value_or(Cause{FaultKind::kFailed, failure}));
  throw_if_broken(lock, wait.text);
}

void Monitor::raise(const std::string& cause) {
  const Lock lock(mutex_);
  catch_up();  // a fault that a peer has told of came first
  break_group(Cause{FaultKind::kFailed, cause});
}

bool Monitor::is_broken() const {
  const Lock lock(mutex_);
  return fault_.has_value();
}

void Monitor::throw_if_broken(const std::string& call) const {
  throw_if_broken(Lock(mutex_), call);
}

void Monitor::throw_if_broken(const Lock& /*lock*/, const std::string& call) const {
  if (!fault_) return;
  throw Fault("cgx: " + call + " failed in " + membership_.describe_group() + ": " + fault_->text,
              fault_->kind);
}

std::optional<Cause> Monitor::check_members(const std::vector<int>& ranks, bool failed) {
  const Lock lock(mutex_);
  catch_up();
  return fault_ ? fault_ : liveness_.check_members(ranks, failed, now_);
}

// The log gets it too, as the program may never look at the call, or be killed by its launcher first.
void Monitor::break_group(const std::optional<Cause>& cause) {
  if (!cause || fault_) return;
  fault_ = {cause->kind, printable(cause->text, kLongestText)};
  order_->end();
  send_to_all(*fault_);
  if (process_->record_fault(membership_.name, *fault_)) {
    log_line(membership_.describe(membership_.rank) + " found " + membership_.describe_group() +
             " broken: " + fault_->text);
  }
  end_waits();
  alarm_.notify_one();
}

void Monitor::end_waits() {
  for (const Watched& watched : watched_) {
    if (watched.cancel) watched.cancel();
  }
  wake_waiters();
}

void Monitor::wake_waiters() {
  changed_.notify_all();
  if (has_listener_) mesh_.wake();
}

void Monitor::send_to_all(const ControlMessage& message) {
  for (int peer = 0; peer < membership_.size(); ++peer) mesh_.send(peer, message);
}

void Monitor::run() {
  Lock lock(mutex_);
  Clock::time_point next_tick = Clock::now();
  while (true) {
    alarm_.wait_until(lock, next_tick, [this] { return leaving_ || (fault_ && on_fault_); });
    if (fault_ && on_fault_) {
      lock.unlock();
      std::exchange(on_fault_, nullptr)();
      lock.lock();
    } else if (leaving_) {
      return;
    } else {
      next_tick = std::max(next_tick + kTick, Clock::now() + kTick / 2);
      tick();
    }
  }
}

void Monitor::catch_up() {
  for (int reads = 0; reads < kMostReadsInARow; ++reads) {
    const std::vector<int> ready = mesh_.ready();
    if (ready.empty()) return;
    for (const int peer : ready) serve(peer);
    wake_waiters();
  }
}

void Monitor::serve(int peer) {
  std::vector<ControlMessage> messages;
  bool open = false;
  try {
    open = mesh_.serve(peer, messages);
  } catch (const MalformedRecord&) {
    break_group(Cause{FaultKind::kFailed, membership_.describe(peer) + " sent a malformed control message"});
  }
  for (ControlMessage& message : messages) receive(peer, std::move(message));
  if (open) return;
  mesh_.close(peer);
  liveness_.disconnected(peer, now_);
  break_group(liveness_.check_departures(calls_));
}

void Monitor::receive(int peer, ControlMessage message) {
  liveness_.heard(peer, now_);
  if (fault_) return;
  if (auto* call = std::get_if<CallMade>(&message)) {
    liveness_.reached(peer, call->number);
    break_group(agreement_.record(peer, std::move(*call)));
  } else if (const auto* failed = std::get_if<CallFailed>(&message)) {
    ++failures_[failed->number];
  } else if (const auto* send = std::get_if<SendBegun>(&message)) {
    transfers_.record_send({send->tag, peer, send->contents});
  } else if (const auto* heartbeat = std::get_if<Heartbeat>(&message)) {
    liveness_.reached(peer, heartbeat->calls);
    process_->waits().hear(membership_.members[peer].global_rank, heartbeat->wait);
  } else if (const auto* goodbye = std::get_if<Goodbye>(&message)) {
    liveness_.reached(peer, goodbye->calls);
    liveness_.said_goodbye(peer, goodbye->reason);
    break_group(liveness_.check_departures(calls_));
  } else {
    break_group(std::get<Cause>(message));
  }
}

void Monitor::tick() {
  now_ += kTick;
  catch_up();
  if (fault_) return;
  for (Blocked& blocked : blocked_) review(blocked);
  break_group(process_->deadlock());
  break_group(transfers_.check());
  for (Watched& watched : watched_) review(watched);
  if (now_ >= next_heartbeat_) send_heartbeats();
}

void Monitor::send_heartbeats() {
  next_heartbeat_ = now_ + std::min<Duration>(options_.liveness_timeout / 10, 1s);
  const ControlMessage heartbeat = Heartbeat{calls_, process_->waits().own()};
  for (int peer = 0; peer < membership_.size(); ++peer) {
    if (!mesh_.has_backlog(peer)) mesh_.send(peer, heartbeat);
  }
}

void Monitor::review(Watched& watched) {
  // A call that ends within a tick of Ctrl-C leaves the group whole, for a program that catches it.
  if (std::exchange(watched.interrupted, watched.wait.interrupts != interrupt_count())) {
    break_group(Cause{FaultKind::kInterrupted,
                      membership_.describe(membership_.rank) + " was interrupted by SIGINT"});
  }
  break_group(liveness_.check(watched.wait, watched.since, now_));
  if (fault_ || now_ - watched.since < watched.next_log) return;
  const std::vector<int> awaited = liveness_.awaited(watched.wait);
  const std::string reason =
      awaited.empty() ? "" : process_->waits().describe(membership_.members[awaited[0]].global_rank);
  log_line(membership_.describe(membership_.rank) + " has waited " + describe_duration(watched.next_log) +
           " in " + watched.wait.text + " for " + liveness_.describe_awaited(watched.wait) +
           (reason.empty() ? "" : "; " + reason));
  watched.next_log *= 2;
}

void Monitor::review(Blocked& blocked) {
  // Without announcements, a peer's count of calls is too far behind to accuse it by.
  if (!options_.check_agreement || !blocked.is_caller) return;
  const std::vector<int> awaited = liveness_.awaited(blocked.wait);
  if (!awaited.empty()) {
    process_->still_waiting(membership_, awaited[0],
                            "in " + blocked.wait.text + " in " + membership_.describe_group());
  } else if (blocked.reported) {
    process_->waits().stop_waiting();
  }
  blocked.reported = !awaited.empty();
}

}  // namespace cgx::control
