#include "environments/startup_monitor.h"

#include <condition_variable>
#include <map>
#include <mutex>

#include "base/record.h"

namespace cgx::environments {
namespace {

using namespace std::chrono_literals;

constexpr Duration kShortestPause = 20ms;
constexpr Duration kLongestPause = 500ms;

// How long a rank stays after a fault for the others to learn of it. It may be the one that serves the store.
constexpr Duration kTimeToTell = 2s;

// Once a connection has broken, a rank that is silent for this long is taken to be the reason.
constexpr Duration kTimeToAnswer = 3s;

// The store's process may have made its group and ended. The others then finish within this time.
constexpr Duration kTimeToFinishWithoutStore = 4s;

// Bytes of another version count as none. The group's handshake names that fault.
template <typename Record>
std::optional<Record> try_record(std::string_view bytes) {
  try {
    return from_record<Record>(bytes);
  } catch (const MalformedRecord&) {
    return std::nullopt;
  }
}

// The time since `last`, which becomes the present. A long gap counts for little: this process did not run,
// and the whole job may have been suspended.
Clock::duration time_awake_since(Clock::time_point& last) {
  const Clock::time_point before = std::exchange(last, Clock::now());
  return std::min<Clock::duration>(last - before, 2 * kLongestPause);
}

}  // namespace

struct StartupMonitor::Shared {
  enum class Stage : std::uint8_t { kWatching, kSuspecting, kLeaving };

  void enter(Stage next) {
    stage = next;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;

  // From the rank to its thread.
  Stage stage = Stage::kWatching;
  std::optional<std::string> error;

  // From the thread to its rank.
  std::optional<std::string> fault;
  bool all_have_answered = false;
  bool store_is_lost = false;
  Clock::duration store_silence{};  // the rank adds to it, and the thread clears it
};

// The thread's work.
class StartupMonitor::Heartbeats {
 public:
  Heartbeats(const Options& options, Shared& shared)
      : options_(options), shared_(shared), store_(options.connect()) {
    if (options.present.empty()) notice_bytes_ = store_->get(key("notice")).value_or("");
  }

  void run() {
    std::optional<Deadline> stay;
    while (true) {
      std::unique_lock lock(shared_.mutex);
      const Stage stage = shared_.stage;
      const std::optional<std::string> error = shared_.error;
      lock.unlock();
      if (stage == Stage::kLeaving && !error && !notice_) break;

      read_notice();
      if (!notice_ && error) post(own_.last_words = options_.name + " failed with " + *error);
      const bool all_have_answered = !notice_ && listen(stage == Stage::kSuspecting);
      beat();
      if (stage == Stage::kLeaving) {
        if (!stay) stay.emplace(kTimeToTell);
        if (all_know(*notice_)) break;
        if (stay->has_passed()) return leave_early();
      }

      lock.lock();
      if (notice_ && !shared_.fault) shared_.fault = notice_->fault;
      shared_.all_have_answered = stage == Stage::kSuspecting && all_have_answered;
      shared_.store_silence = {};
      shared_.changed.notify_all();
      shared_.changed.wait_for(lock, pause(stage), [&] { return shared_.stage != stage; });
    }
    say_goodbye();
  }

 private:
  using Stage = Shared::Stage;

  struct SignOfLife {
    std::int64_t count = 0;
    std::string name;
    std::string last_words{};  // for ranks that come too late for its notice
    bool has_left = false;

    auto fields() { return std::tie(count, name, last_words, has_left); }
  };

  struct FaultNotice {
    std::string token;
    std::string fault;
    std::int64_t count = 0;

    auto fields() { return std::tie(token, fault, count); }
  };

  // What has been heard of another rank.
  struct Observation {
    std::string bytes;  // of its latest heartbeat
    Clock::duration silence{};
    bool has_answered = false;
  };

  std::string key(const std::string& name) const { return options_.prefix + "cgx/startup/" + name; }
  std::string heartbeat_key(int rank) const { return key("heartbeat/" + std::to_string(rank)); }
  std::string readers_key(const FaultNotice& notice) const { return key("readers/" + notice.token); }

  bool all_know(const FaultNotice& notice) { return store_->add(readers_key(notice), 0) >= options_.size; }

  // Short at first, when most errors come, and while a notice is being spread.
  Duration pause(Stage stage) const {
    if (stage == Stage::kLeaving) return 5 * kShortestPause;
    return std::min({kShortestPause * own_.count, kLongestPause,
                     std::max(options_.liveness_timeout / 8, kShortestPause)});
  }

  void beat() {
    if (is_poster_) {
      ++notice_->count;
      store_->set(key("notice"), to_record(*notice_));
    }
    ++own_.count;
    store_->set(heartbeat_key(options_.rank), to_record(own_));
  }

  void say_goodbye() {
    own_.has_left = true;
    store_->set(heartbeat_key(options_.rank), to_record(own_));
  }

  // Some rank has not read the notice. If the error is ours, our silence will lead it to our last words.
  void leave_early() {
    if (own_.last_words.empty()) say_goodbye();
  }

  void adopt(FaultNotice notice, bool is_poster) {
    store_->add(readers_key(notice), 1);
    notice_ = std::move(notice);
    is_poster_ = is_poster;
  }

  void post(const std::string& fault) { adopt({random_token(), fault}, true); }

  // If several ranks post at once, all settle on the least token.
  void read_notice() {
    const std::string before = std::exchange(notice_bytes_, store_->get(key("notice")).value_or(""));
    if (notice_bytes_ == before) return;
    const auto found = try_record<FaultNotice>(notice_bytes_);
    if (found && (!notice_ || found->token < notice_->token) && !all_know(*found)) adopt(*found, false);
  }

  // Reads the heartbeat of the next rank that is at work, or of every rank, and posts a silence that is too
  // long. Returns whether each of them has been heard.
  bool listen(bool to_all) {
    const Clock::duration elapsed = time_awake_since(last_listened_);
    const Duration limit = std::min(options_.liveness_timeout, to_all ? kTimeToAnswer : Duration::max());
    if (to_all != std::exchange(listens_to_all_, to_all)) peers_.clear();
    bool all_have_answered = true;
    for (int step = 1; step < options_.size; ++step) {
      const int rank = (options_.rank + step) % options_.size;
      const std::string bytes = store_->get(heartbeat_key(rank)).value_or("");
      const std::optional<SignOfLife> heartbeat = try_record<SignOfLife>(bytes);
      if (heartbeat ? heartbeat->has_left : options_.present.empty()) continue;

      const auto [entry, is_new] = peers_.try_emplace(rank, Observation{bytes});
      Observation& peer = entry->second;
      if (bytes != peer.bytes) {
        peer = {bytes, {}, true};
      } else if (!is_new && (peer.silence += elapsed) > limit) {
        post(describe_silence(heartbeat ? *heartbeat : SignOfLife{0, options_.present[rank]}, limit));
        return false;
      }
      all_have_answered = all_have_answered && peer.has_answered;
      if (!to_all) break;
    }
    return all_have_answered;
  }

  std::string describe_silence(const SignOfLife& last, Duration silence) const {
    if (!last.last_words.empty()) return last.last_words;
    return concat(last.name, " died, or is frozen or cut off: nothing heard for ", describe_duration(silence),
                  silence == options_.liveness_timeout ? " (CGX_LIVENESS_TIMEOUT)" : "",
                  ". Look at its log, its host and the network");
  }

  const Options& options_;
  Shared& shared_;
  const std::shared_ptr<Store> store_;
  SignOfLife own_{0, options_.name};

  std::map<int, Observation> peers_;
  Clock::time_point last_listened_ = Clock::now();
  bool listens_to_all_ = false;

  std::string notice_bytes_;           // as they were last read
  std::optional<FaultNotice> notice_;  // that this rank believes
  bool is_poster_ = false;
};

StartupMonitor::StartupMonitor(Options options)
    : options_(std::move(options)), shared_(std::make_shared<Shared>()) {
  thread_.start([options = options_, shared = shared_] {
    try {
      Heartbeats(options, *shared).run();
    } catch (const StoreLost&) {
      const std::scoped_lock lock(shared->mutex);
      shared->store_is_lost = true;
      shared->changed.notify_all();
    }
  });
}

StartupMonitor::~StartupMonitor() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->enter(Shared::Stage::kLeaving);
}

std::optional<std::string> StartupMonitor::fault() {
  const std::scoped_lock lock(shared_->mutex);
  if (shared_->fault) return shared_->fault;
  const Clock::duration silence = shared_->store_silence += time_awake_since(last_look_);
  if (shared_->store_is_lost && silence > kTimeToFinishWithoutStore) return describe_lost_store();
  if (shared_->store_is_lost || silence <= options_.liveness_timeout) return std::nullopt;
  return concat(options_.store_owner, " is frozen or cut off: its store has not answered for ",
                describe_duration(options_.liveness_timeout),
                " (CGX_LIVENESS_TIMEOUT). Check the process, its host and the network");
}

std::optional<std::string> StartupMonitor::explain_error() {
  std::unique_lock lock(shared_->mutex);
  shared_->enter(Shared::Stage::kSuspecting);
  shared_->changed.wait_for(lock, 2 * kTimeToAnswer, [&] {
    return shared_->fault || shared_->store_is_lost || shared_->all_have_answered;
  });
  return !shared_->fault && shared_->store_is_lost ? describe_lost_store() : shared_->fault;
}

void StartupMonitor::leave(const std::optional<std::string>& error) {
  std::unique_lock lock(shared_->mutex);
  shared_->error = error;
  shared_->enter(Shared::Stage::kLeaving);
  lock.unlock();
  thread_.wait(kTimeToTell + kLongestPause);
}

std::string StartupMonitor::describe_lost_store() const {
  return options_.store_owner +
         " died or exited, and the store with it. Look at its log, and for an out-of-memory kill on its host";
}

}  // namespace cgx::environments
