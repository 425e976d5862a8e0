#include "ops/control/monitor.h"

#include <algorithm>
#include <utility>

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

// How often a quiet peer is dialled. TCP repeats the attempt after a second, so a peer is heard within about
// a second of an outage's end, however long that lasted.
constexpr Duration kDialInterval = 2s;

// How long a broken group tries to deliver its last messages.
constexpr Duration kTimeToLeave = 1s;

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

Monitor::Monitor(Membership membership, Sockets sockets, std::shared_ptr<Process> process, Options options)
    : membership_(std::move(membership)),
      tree_(membership_),
      process_(std::move(process)),
      order_(process_->order_for(membership_)),
      options_(options),
      mesh_(std::move(sockets)),
      agreement_(membership_, tree_, std::bind_front(&Mesh::send, &mesh_)),
      bulletin_(membership_, tree_, std::bind_front(&Mesh::send, &mesh_)),
      transfers_(membership_),
      liveness_(membership_, tree_, options.liveness_timeout),
      gossip_(membership_, tree_) {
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
    if (left_) return;
    left_ = now_;
    const auto faults = process_->faults();
    mesh_.send_to_all(PresenceChanged{membership_.rank, Presence::kLeft, calls_,
                                      faults.empty() ? "" : faults[0].second.text});
  }
  if (membership_.is_default) process_->set_member_check(nullptr);
  mesh_.wake();
  if (thread_.joinable()) thread_.join();
  const Lock lock(mutex_);
  mesh_.close_all();
  if (!fault_) fault_ = {FaultKind::kLeft, "the group has been destroyed"};
  end_waits();
}

// Others may still need what this rank has sent last, such as the result of an all-reduce.
bool Monitor::has_said_goodbye() const {
  if (!left_) return false;
  const auto is_told = [this](int peer) { return mesh_.is_delivered(peer) || !liveness_.is_present(peer); };
  return (fault_ && now_ - *left_ > kTimeToLeave) || std::ranges::all_of(mesh_.peers(), is_told);
}

std::uint64_t Monitor::announce(Call call) {
  const Lock lock(mutex_);
  throw_if_broken(lock, call.text);
  record_call(std::move(call));
  return calls_;
}

void Monitor::record_call(Call call) {
  ++calls_;
  bulletin_.note_call();
  process_->note_call();
  if (options_.check_agreement) {
    const std::uint64_t turn =
        process_->has_several_callers() ? CallOrder::kUnordered : order_->record(call.signature);
    break_group(agreement_.record_own(std::move(call), turn));
  }
  break_group(liveness_.check_departures(calls_));
  publish_agreement();
}

Bulletin::Ticket Monitor::cast(Call call, Blob contents) {
  const Lock lock(mutex_);
  throw_if_broken(lock, call.text);
  Bulletin::Ticket ticket = bulletin_.cast(std::move(contents));
  record_call(std::move(call));
  return ticket;
}

Bulletin::Ticket Monitor::post(std::string_view name, std::int64_t stage, std::optional<Blob> contents) {
  const Lock lock(mutex_);
  return bulletin_.post(name, stage, std::move(contents));
}

void Monitor::fill(const Bulletin::Ticket& ticket, Blob contents) {
  const Lock lock(mutex_);
  bulletin_.fill(ticket, std::move(contents));
  changed_.notify_all();
}

bool Monitor::has_replies(const Bulletin::Ticket& ticket) const {
  const Lock lock(mutex_);
  return bulletin_.peek(ticket).has_value();
}

Bulletin::Replies Monitor::await_replies(const Bulletin::Ticket& ticket, const Wait& wait) {
  Lock lock(mutex_);
  while (true) {
    // A call that another rank has made in place of its ballot is a mismatch, which its agreement shows.
    std::optional<Bulletin::Replies> replies = bulletin_.ask(ticket);
    if (replies && (!ticket.is_ballot() || agreed_ >= wait.call)) return std::move(*replies);
    break_group(liveness_.check_departures(wait.call));
    throw_if_broken(lock, wait.text);
    changed_.wait(lock);
  }
}

std::vector<int> Monitor::lost_ranks() const {
  const Lock lock(mutex_);
  std::vector<int> ranks;
  for (int member = 0; member < membership_.size(); ++member) {
    if (!liveness_.is_present(member)) ranks.push_back(membership_.members[member].global_rank);
  }
  return ranks;
}

void Monitor::expect_all_to_live(bool expects) {
  const Lock lock(mutex_);
  expects_all_to_live_ = expects;
}

void Monitor::contribute(std::uint64_t call, Blob values) {
  const Lock lock(mutex_);
  if (fault_) return;
  break_group(agreement_.contribute(call, std::move(values)));
  publish_agreement();
}

Blob Monitor::take_result(std::uint64_t call) {
  const Lock lock(mutex_);
  return agreement_.take_result(call);
}

// A call may be over once it is agreed, and the process may then end at once. So it counts as agreed only
// when the kernel has taken all that the others need from this rank.
void Monitor::publish_agreement() {
  const std::uint64_t agreed = options_.check_agreement ? agreement_.agreed() : calls_;
  if (agreed == agreed_) return;
  const auto has_backlog = [this](int peer) { return mesh_.has_backlog(peer); };
  if (options_.check_agreement && std::ranges::any_of(tree_.branches(), has_backlog)) return;
  agreed_ = agreed;
  changed_.notify_all();
}

void Monitor::announce_send(const Transfer& transfer) {
  const Lock lock(mutex_);
  follow(transfer.peer);
  if (liveness_.has_ended(transfer.peer) || transfer.peer == membership_.rank) return;
  mesh_.send({&transfer.peer, 1}, SendBegun{transfer.tag, transfer.contents});
}

void Monitor::record_receive(const Transfer& transfer) {
  const Lock lock(mutex_);
  transfers_.record_receive(transfer);
}

void Monitor::record_source(const Transfer& transfer, int source) {
  const Lock lock(mutex_);
  transfers_.record_source(transfer, source);
}

bool Monitor::is_agreed(std::uint64_t call) const {
  const Lock lock(mutex_);
  return agreed_ >= call;
}

void Monitor::await_agreement(const Wait& wait) {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return fault_ || agreed_ >= wait.call; });
  throw_if_broken(lock, wait.text);
}

void Monitor::settle(const Wait& wait, const std::string& error) {
  Lock lock(mutex_);
  throw_if_broken(lock, wait.text);
  if (wait.call != 0) mesh_.send(tree_.branches(), CallFailed{wait.call});
  const auto failed_everywhere = [&] {
    return wait.call != 0 && failures_[wait.call] == membership_.size() - 1;
  };
  follow_all_if_tree_is_cut();
  changed_.wait_for(lock, kTimeToSettle,
                    [&] { return fault_ || failed_everywhere() || liveness_.explain(wait); });
  if (!fault_ && failed_everywhere()) {
    failures_.erase(wait.call);
    return;
  }
  const std::string failure =
      wait.text + " failed on " + membership_.describe(membership_.rank) + ": " + error;
  break_group(liveness_.explain(wait).value_or(Cause{FaultKind::kFailed, failure}));
  throw_if_broken(lock, wait.text);
}

void Monitor::raise(const std::string& cause, FaultKind kind) {
  const Lock lock(mutex_);
  catch_up();  // a fault that a peer has told of came first
  break_group(Cause{kind, cause});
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
  follow_all_if_tree_is_cut();
  return fault_ ? fault_ : liveness_.check_members(ranks, failed, now_);
}

// The log gets it too, as the program may never look at the call, or be killed by its launcher first.
void Monitor::break_group(const std::optional<Cause>& cause) {
  if (!cause || fault_) return;
  fault_ = {cause->kind, printable(cause->text, kLongestText)};
  // Where two groups are swapped, the wrong call on the other one may be yet to come.
  if (cause->kind != FaultKind::kMisordered) order_->end();
  mesh_.send_to_all(*fault_);
  if (process_->record_fault(membership_.name, *fault_)) {
    log_line(membership_.describe(membership_.rank) + " found " + membership_.describe_group() +
             " broken: " + fault_->text);
  }
  end_waits();
  mesh_.wake();
}

void Monitor::end_waits() {
  for (const Watched& watched : watched_) {
    if (watched.cancel) watched.cancel();
  }
  changed_.notify_all();
}

void Monitor::run() {
  Lock lock(mutex_);
  Clock::time_point next_tick = Clock::now();
  while (true) {
    if (fault_ && on_fault_) {
      lock.unlock();
      std::exchange(on_fault_, nullptr)();
      lock.lock();
    }
    if (has_said_goodbye()) return;
    // No event says that bytes have been delivered.
    const Duration longest = left_ ? 10ms : kTick;
    lock.unlock();
    const std::vector<int> ready =
        mesh_.wait(std::clamp(std::chrono::ceil<Duration>(next_tick - Clock::now()), Duration(0), longest));
    lock.lock();
    serve(ready);
    if (Clock::now() < next_tick) continue;
    next_tick = std::max(next_tick + kTick, Clock::now() + kTick / 2);
    tick();
  }
}

void Monitor::catch_up() {
  for (int reads = 0; reads < kMostReadsInARow; ++reads) {
    const std::vector<int> ready = mesh_.ready();
    if (ready.empty()) return;
    serve(ready);
  }
}

void Monitor::serve(const std::vector<int>& descriptors) {
  for (const int descriptor : descriptors) {
    if (std::optional<Mesh::Arrival> arrival = mesh_.serve(descriptor)) handle(std::move(*arrival));
  }
  publish_agreement();
}

void Monitor::handle(Mesh::Arrival arrival) {
  using Kind = Mesh::Arrival::Kind;
  const int peer = arrival.peer;
  try {
    for (ControlMessage& message : arrival.messages) receive(peer, std::move(message));
  } catch (const MalformedRecord&) {
    arrival.kind = Kind::kMalformed;
  }
  switch (arrival.kind) {
    case Kind::kHello:
      return liveness_.answered(peer, now_);
    case Kind::kBytes:
      return liveness_.heard(peer, now_);
    case Kind::kClosed: {
      if (left_) return;  // that is how a peer answers a goodbye
      const bool is_counted = options_.check_agreement && tree_.is_branch(peer);
      return learn(peer, {peer, Presence::kDied,
                          is_counted ? agreement_.calls_from(peer) : PresenceChanged::kUnknown});
    }
    case Kind::kRefused:
      // A firewall can refuse too. So this counts only where no link and no other rank can say more.
      if (liveness_.is_out_of_sight(peer)) learn(peer, {peer, Presence::kLeft});
      return;
    case Kind::kTimedOut:
      return break_group(
          Cause{FaultKind::kUnresponsive, membership_.describe(peer) + " is cut off from " +
                                              membership_.describe(membership_.rank) +
                                              ": their connection timed out. Check the network"});
    case Kind::kMalformed:
      return break_group(
          Cause{FaultKind::kFailed, membership_.describe(peer) + " sent a malformed control message"});
  }
}

void Monitor::receive(int peer, ControlMessage message) {
  if (const auto* news = std::get_if<PresenceChanged>(&message)) return learn(peer, *news);
  if (fault_) return;
  if (auto* tally = std::get_if<Tally>(&message)) {
    break_group(agreement_.record(peer, std::move(*tally)));
  } else if (auto* agreed = std::get_if<Agreed>(&message)) {
    agreement_.record(peer, std::move(*agreed));
  } else if (const auto* splits = std::get_if<Splits>(&message)) {
    relay(peer, message);
    break_group(agreement_.record(*splits));
  } else if (const auto* failed = std::get_if<CallFailed>(&message)) {
    relay(peer, message);
    ++failures_[failed->number];
    changed_.notify_all();
  } else if (const auto* notes = std::get_if<Notes>(&message)) {
    bulletin_.record(peer, *notes);
    changed_.notify_all();
  } else if (const auto* send = std::get_if<SendBegun>(&message)) {
    transfers_.record_send({send->tag, peer, send->contents});
  } else if (auto* heartbeat = std::get_if<Heartbeat>(&message)) {
    for (const auto& [global_rank, edge] : heartbeat->edges) process_->waits().hear(global_rank, edge);
    gossip_.record(peer, std::move(*heartbeat));
  } else {
    break_group(std::get<Cause>(message));
  }
}

void Monitor::relay(int source, const ControlMessage& message) {
  std::vector<int> peers = mesh_.peers();
  std::erase_if(peers, [&](int peer) { return !tree_.passes(source, peer); });
  mesh_.send(peers, message);
}

// What this rank observes of a peer counts as news from that peer.
void Monitor::learn(int source, const PresenceChanged& news) {
  liveness_.record(news, now_);
  relay(source, news);
  // Its link may still hold messages, unless the news came that way.
  if (news.rank == source && liveness_.has_ended(source)) {
    mesh_.close(source);
    gossip_.forget(source);
  }
  if (!left_) break_group(liveness_.check_departures(calls_));
  if (!left_ && expects_all_to_live_ && news.presence == Presence::kDied) break_group(liveness_.explain({}));
  changed_.notify_all();
}

void Monitor::follow(int member) {
  if (!left_ && liveness_.follow(member, now_)) mesh_.dial(member);
}

// Ranks may go on after those between them have finished, and then nothing is heard of them but directly.
void Monitor::follow_all_if_tree_is_cut() {
  if (fault_ || !liveness_.has_relay_left()) return;
  for (int member = 0; member < membership_.size(); ++member) follow(member);
}

void Monitor::tick() {
  now_ += kTick;
  catch_up();
  const std::vector<int> quiet = liveness_.quiet_peers(now_);
  if (now_ >= next_dial_) {
    next_dial_ = now_ + kDialInterval;
    mesh_.drop_unanswered();
    if (!fault_) std::ranges::for_each(quiet, std::bind_front(&Mesh::dial, &mesh_));
  }
  if (fault_) return;
  for (const int peer : quiet) gossip_.doubt(peer);
  for (const PresenceChanged& news : liveness_.observe(now_)) learn(news.rank, news);
  if (left_) return;
  for (Blocked& blocked : blocked_) review(blocked);
  break_group(process_->deadlock());
  break_group(transfers_.check());
  for (Watched& watched : watched_) review(watched);
  bulletin_.flush();
  send_heartbeats();
}

// News moves on at every tick, and without any a heartbeat is still due at intervals.
void Monitor::send_heartbeats() {
  const bool is_due = now_ >= next_heartbeat_;
  if (is_due) next_heartbeat_ = now_ + std::min<Duration>(options_.liveness_timeout / 10, 1s);
  const WaitEdge edge = process_->waits().own();
  for (const int peer : mesh_.peers()) {
    if (mesh_.has_backlog(peer)) continue;
    Heartbeat heartbeat = gossip_.heartbeat_for(peer, calls_, edge);
    Heartbeat& last = last_heartbeats_[peer];
    if (!is_due && (heartbeat == last || !tree_.is_branch(peer))) continue;
    mesh_.send({&peer, 1}, heartbeat);
    last = std::move(heartbeat);
  }
}

std::optional<Laggards> Monitor::laggards_of(const Wait& wait) const {
  if (wait.call != 0) return wait.call <= agreement_.agreed() ? std::nullopt : gossip_.short_of(wait.call);
  if (wait.peer == Wait::kAnyPeer) return std::nullopt;
  return Laggards{.ranks = RankList::of(wait.peer)};
}

// As in "rank 1 (node0), which has not made the call".
std::string Monitor::describe_awaited(const Wait& wait) const {
  const std::optional<Laggards> laggards = laggards_of(wait);
  if (!laggards) return wait.call == 0 ? "any rank" : "the transfer, which every rank has started";
  std::string ranks = membership_.describe(laggards->ranks);
  if (wait.call == 0) return ranks;
  return ranks + (laggards->ranks.count > 1 ? ", which have" : ", which has") + " not made the call";
}

void Monitor::review(Watched& watched) {
  const Wait& wait = watched.wait;
  const Duration waited = now_ - watched.since;
  const auto self = [this] { return membership_.describe(membership_.rank); };
  // A call that ends within a tick of Ctrl-C leaves the group whole, for a program that catches it.
  if (std::exchange(watched.interrupted, wait.interrupts != interrupt_count())) {
    break_group(Cause{FaultKind::kInterrupted, self() + " was interrupted by SIGINT"});
  }
  if (wait.peer != Wait::kAnyPeer) {
    follow(wait.peer);
  } else if (waited > options_.liveness_timeout / 4) {
    follow_all_if_tree_is_cut();
  }
  break_group(liveness_.check(wait, watched.since, now_));
  // However short the timeout, the news of who has made the call must have had time to arrive.
  if (waited > std::max(wait.timeout, tree_.hops() * kTick)) {
    break_group(Cause{FaultKind::kTimeout, "the timeout of " + describe_duration(wait.timeout) +
                                               " ran out while " + self() + " waited for " +
                                               describe_awaited(wait) +
                                               ". If that is only slow, give the group a longer timeout"});
  }
  if (fault_ || waited < watched.next_log) return;
  const std::optional<Laggards> laggards = laggards_of(wait);
  const std::string reason =
      laggards ? process_->waits().describe(membership_.members[laggards->ranks.lowest[0]].global_rank) : "";
  log_line(self() + " has waited " + describe_duration(watched.next_log) + " in " + wait.text + " for " +
           describe_awaited(wait) + (reason.empty() ? "" : "; " + reason));
  watched.next_log *= 2;
}

void Monitor::review(Blocked& blocked) {
  // Without agreement, a call need not wait for every rank.
  if (!options_.check_agreement || !blocked.is_caller) return;
  const std::optional<Laggards> laggards = laggards_of(blocked.wait);
  if (laggards) {
    process_->still_waiting(membership_, laggards->ranks.lowest[0],
                            "in " + blocked.wait.text + " in " + membership_.describe_group(),
                            laggards->serial);
  } else if (blocked.reported) {
    process_->waits().stop_waiting();
  }
  blocked.reported = laggards.has_value();
}

}  // namespace cgx::control
