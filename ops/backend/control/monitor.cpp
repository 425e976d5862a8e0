#include "ops/backend/control/monitor.h"

#include <algorithm>

#include "ops/backend/control/interrupts.h"
#include "ops/backend/control/log.h"

namespace cgx::control {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = Note::Kind;
using namespace std::chrono_literals;

// The monitor's clock advances by one tick however long it has been since the last. So a job that was
// suspended as a whole, or starved of CPU, does not take the gap for its peers' silence.
constexpr Liveness::Time kTick = 200ms;

// How long a failed call waits to learn the cause from its peers.
constexpr Liveness::Time kTimeToSettle = 3s;

}  // namespace

Monitor::Watch::Watch(Monitor& monitor, Wait wait) : monitor_(monitor) {
  const Lock lock(monitor.mutex_);
  // The clock is up to a tick behind, and a timeout must not come early.
  const Liveness::Time since = monitor.now_ + kTick;
  entry_ = monitor.watched_.insert(
      monitor.watched_.end(),
      {std::move(wait), since, monitor.options_.liveness_timeout / 2, interrupt_count()});
}

Monitor::Watch::~Watch() {
  const Lock lock(monitor_.mutex_);
  monitor_.watched_.erase(entry_);
}

Monitor::Monitor(Roster roster, std::vector<Socket> sockets, std::shared_ptr<Process> process,
                 Options options)
    : roster_(std::move(roster)),
      process_(std::move(process)),
      options_(options),
      mesh_(std::move(sockets)),
      ledger_(roster_),
      liveness_(roster_, options.liveness_timeout, options.check_agreement) {}

void Monitor::start(std::function<void()> on_fault) {
  on_fault_ = std::move(on_fault);
  thread_ = std::thread(&Monitor::run, this);
}

void Monitor::leave() {
  {
    const Lock lock(mutex_);
    if (std::exchange(leaving_, true)) return;
    send_to_all({.kind = Kind::kGoodbye, .calls = calls_, .text = process_->first_fault()});
  }
  mesh_.wake();
  if (thread_.joinable()) thread_.join();
  const Lock lock(mutex_);
  for (int peer = 0; peer < roster_.size(); ++peer) mesh_.close(peer);
  if (!fault_) fault_ = "the group has been destroyed";
  changed_.notify_all();
}

std::uint64_t Monitor::announce(const Call& call) {
  const Lock lock(mutex_);
  throw_if_broken(lock, call.text);
  ++calls_;
  if (options_.check_agreement) {
    std::vector<std::uint64_t> positions = process_->record(roster_, call.text);
    Note note{.kind = Kind::kCall, .calls = calls_, .fingerprint = call.fingerprint, .text = call.text};
    for (int peer = 0; peer < roster_.size(); ++peer) {
      note.position = positions[peer];
      note.sent = call.sent.empty() ? 0 : call.sent[peer];
      note.expected = call.expected.empty() ? 0 : call.expected[peer];
      mesh_.send(peer, note);
    }
    break_group(ledger_.record_own(call, std::move(positions)));
  }
  break_group(liveness_.check_departures(calls_));
  return calls_;
}

bool Monitor::is_agreed(std::uint64_t call) const {
  const Lock lock(mutex_);
  return !options_.check_agreement || ledger_.agreed() >= call;
}

void Monitor::await_agreement(const Wait& wait) {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return fault_ || !options_.check_agreement || ledger_.agreed() >= wait.call; });
  throw_if_broken(lock, wait.text);
}

void Monitor::settle(const Wait& wait, const std::string& error) {
  Lock lock(mutex_);
  if (wait.call != 0) send_to_all({.kind = Kind::kFailure, .calls = wait.call});
  const auto failed_everywhere = [&] { return wait.call != 0 && failures_[wait.call] == roster_.size() - 1; };
  changed_.wait_for(lock, kTimeToSettle,
                    [&] { return fault_ || failed_everywhere() || liveness_.explain(wait); });
  if (!fault_ && failed_everywhere()) {
    failures_.erase(wait.call);
    return;
  }
  break_group(liveness_.explain(wait).value_or(wait.text + " failed on " + roster_.describe(roster_.rank) +
                                               ": " + error));
  throw_if_broken(lock, wait.text);
}

void Monitor::raise(const std::string& cause) {
  const Lock lock(mutex_);
  break_group(cause);
}

bool Monitor::is_broken() const {
  const Lock lock(mutex_);
  return fault_.has_value();
}

void Monitor::throw_if_broken(const std::string& call) const {
  throw_if_broken(Lock(mutex_), call);
}

void Monitor::throw_if_broken(const Lock& /*lock*/, const std::string& call) const {
  if (fault_) throw Fault("cgx: " + call + " failed in " + roster_.describe_group() + ": " + *fault_);
}

void Monitor::break_group(const std::optional<std::string>& cause) {
  if (!cause || fault_) return;
  fault_ = printable(*cause);
  process_->record_fault(*fault_);
  send_to_all({.kind = Kind::kFault, .text = *fault_});
  changed_.notify_all();
  mesh_.wake();
}

void Monitor::send_to_all(const Note& note) {
  for (int peer = 0; peer < roster_.size(); ++peer) mesh_.send(peer, note);
}

void Monitor::run() {
  Clock::time_point next_tick = Clock::now();
  while (true) {
    const auto until_tick = std::chrono::ceil<std::chrono::milliseconds>(next_tick - Clock::now());
    const std::vector<int> ready = mesh_.wait(std::max(until_tick, 0ms));
    Lock lock(mutex_);
    for (const int peer : ready) serve(peer);
    if (const Clock::time_point now = Clock::now(); now >= next_tick) {
      next_tick = std::max(next_tick + kTick, now + kTick / 2);
      tick();
    }
    const bool broken = fault_.has_value();
    const bool leaving = leaving_;
    lock.unlock();
    changed_.notify_all();
    if (broken && on_fault_) std::exchange(on_fault_, nullptr)();
    if (leaving) return;
  }
}

void Monitor::serve(int peer) {
  std::vector<Note> notes;
  bool open = false;
  try {
    open = mesh_.serve(peer, notes);
  } catch (const std::runtime_error& error) {
    break_group(roster_.describe(peer) + " " + error.what());
  }
  for (Note& note : notes) receive(peer, std::move(note));
  if (open) return;
  mesh_.close(peer);
  liveness_.disconnected(peer, now_);
  break_group(liveness_.check_departures(calls_));
}

void Monitor::receive(int peer, Note note) {
  liveness_.heard(peer, now_);
  if (fault_) return;
  switch (note.kind) {
    case Kind::kCall:
      liveness_.reached(peer, note.calls);
      return break_group(ledger_.record(peer, std::move(note)));
    case Kind::kHeartbeat:
      liveness_.reached(peer, note.calls);
      return break_group(ledger_.check_progress(peer, note));
    case Kind::kFailure:
      ++failures_[note.calls];
      return;
    case Kind::kFault:
      return break_group(note.text);
    case Kind::kGoodbye:
      liveness_.reached(peer, note.calls);
      liveness_.said_goodbye(peer, std::move(note.text));
      return break_group(liveness_.check_departures(calls_));
  }
}

void Monitor::tick() {
  now_ += kTick;
  if (fault_) return;
  if (now_ >= next_heartbeat_) {
    next_heartbeat_ = now_ + std::min<Liveness::Time>(options_.liveness_timeout / 5, 1s);
    Note heartbeat{.kind = Kind::kHeartbeat, .calls = calls_, .text = process_->latest_call()};
    for (int peer = 0; peer < roster_.size(); ++peer) {
      heartbeat.position = process_->position(roster_.members[peer].global_rank);
      if (!mesh_.has_backlog(peer)) mesh_.send(peer, heartbeat);
    }
  }
  for (Watched& watched : watched_) review(watched);
}

void Monitor::review(Watched& watched) {
  // A call that ends within a tick of Ctrl-C leaves the group whole, for a program that catches it.
  if (std::exchange(watched.interrupted, watched.interrupts != interrupt_count())) {
    break_group(roster_.describe(roster_.rank) + " was interrupted by SIGINT");
  }
  break_group(liveness_.check(watched.wait, watched.since, now_));
  if (!fault_ && now_ - watched.since >= watched.next_log) {
    log(roster_.describe(roster_.rank) + " has waited " + describe(watched.next_log) + " in " +
        watched.wait.text + " for " + liveness_.describe_awaited(watched.wait));
    watched.next_log *= 2;
  }
}

}  // namespace cgx::control
