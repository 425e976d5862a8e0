#include "environments/roll_call.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "environments/messages.h"
#include "environments/text.h"

namespace cgx::environments {
namespace {

using namespace std::chrono_literals;

constexpr Duration kConfirmation = 30s;
constexpr Duration kLinger = 15s;
constexpr Duration kWatchersHeadStart = 1s;
constexpr const char* kAllConfirmed = "confirmed";

class RollCall {
 public:
  RollCall(Store& store, const Member& self, const RollCallOptions& options)
      : store_(store), self_(self), options_(options), watches_(options.serves_store) {}

  Roll run() {
    if (options_.store_is_reused) enter_round();
    try {
      Layout layout = decode_verdict(report());
      check_own_seat(layout);
      confirm(layout);
      leave(nullptr);
      return {std::move(layout), prefix_ + "group"};
    } catch (const Refusal& refusal) {
      leave(&refusal);
      throw;
    }
  }

 private:
  std::string key(std::string_view name) const { return join(prefix_, name); }
  std::vector<Member> members() { return decode_members(store_.get(key("members"), 0s).value_or("")); }

  // Calls `is_done` at growing intervals. Returns false at the deadline.
  template <typename Condition>
  bool poll(Clock::time_point deadline, const Condition& is_done) {
    for (Duration pause = 2ms; !is_done(); pause = std::min<Duration>(pause * 3 / 2, 100ms)) {
      if (Clock::now() >= deadline) return false;
      options_.sleep(pause);
    }
    return true;
  }

  void enter_round() {
    if (self_.rank == 0) {
      round_ = store_.add("cgx/rounds", 1);
      watches_ = keeps_door_ = true;
    } else {
      const auto ticket = store_.add("cgx/tickets", 1);
      const bool admitted = poll(options_.deadline, [&] {
        if (reminder_.is_due()) options_.log("Waiting for rank 0 to open the roll call.");
        const auto door = split(store_.get("cgx/door", 0s).value_or(""), " ");
        if (door.size() != 2 || to_integer(door[1]) < ticket) return false;
        round_ = to_integer(door[0]).value_or(0);
        return round_ > 0;
      });
      if (!admitted) throw absence(join("rank 0 of ", self_.world_size));
    }
    prefix_ = join("cgx/", round_, "/");
  }

  void keep_door() {
    if (keeps_door_) store_.set("cgx/door", join(round_, " ", store_.add("cgx/tickets", 0)));
  }

  // Returns the verdict.
  std::string report() {
    const std::string entry = encode(self_);
    store_.append(key("members"), entry);
    const std::string first_entry = store_.claim(key("first"), entry);
    const bool has_rank = store_.claim(key(join("rank/", self_.rank)), entry) == entry;
    watches_ = watches_ || first_entry == entry;
    try {
      const auto first = decode_members(first_entry);
      if (!has_rank || !self_.problem.empty() || first.size() != 1 ||
          first[0].world_size != self_.world_size || first[0].format_version != self_.format_version) {
        check_agreement(members());
      }
      if (store_.add(key("arrivals"), 1) == self_.world_size) {
        options_.sleep(options_.settle);
        return store_.claim(key("verdict"), encode(arrange(members())));
      }
    } catch (const Refusal& refusal) {
      // A process that comes after the verdict is refused alone: the job may be training by now.
      store_.claim(key("verdict"), encode_refusal(refusal.what()));
      throw;
    }
    if (const auto verdict = await("verdict", options_.deadline)) return *verdict;
    gave_up_ = true;
    const auto present = members();
    if (std::ssize(present) >= self_.world_size)
      return store_.claim(key("verdict"), encode(arrange(present)));
    const Refusal refusal = absence(describe_absent(present, self_.world_size, options_.hosts));
    return store_.claim(key("verdict"), encode_refusal(refusal.what()));
  }

  std::optional<std::string> await(std::string_view name, Clock::time_point deadline) {
    if (!watches_) {
      const auto left = std::chrono::ceil<Duration>(deadline - Clock::now());
      return store_.get(key(name), std::max(left, 0ms) + kWatchersHeadStart);
    }
    std::optional<std::string> value;
    poll(deadline, [&] {
      if (name == "verdict") keep_door();
      if (name == "verdict" && reminder_.is_due()) log_absent();
      value = store_.get(key(name), 0s);
      return value.has_value();
    });
    return value;
  }

  void log_absent() {
    const auto present = members();
    if (std::ssize(present) >= self_.world_size) return;
    options_.log(join("Waiting for ", describe_absent(present, self_.world_size, options_.hosts), "."));
  }

  Refusal absence(const std::string& who) const {
    return Refusal(
        "Missing from the roll call after ", describe(options_.timeout), ": ", who,
        ". Whoever is missing never started, failed early (see its output) or cannot reach the main host. ",
        options_.advice, options_.advice.empty() ? "" : " ",
        "To wait longer, pass CgxEnvironment(timeout=...).");
  }

  void check_own_seat(const Layout& layout) const {
    if (std::ssize(layout.seats) == self_.world_size) {
      const Seat& seat = layout.seats[self_.rank];
      const bool has_device = self_.gpus.empty()
                                  ? seat.device == kNone
                                  : std::ranges::count(self_.gpus, seat.device, &Gpu::index) > 0;
      if (has_device && layout.hosts[seat.node] == self_.host) return;
    }
    throw Refusal("The roll call's verdict has no place for rank ", self_.rank, " on ", self_.host,
                  ". Something else writes to its store; give this job its own MASTER_PORT.");
  }

  void confirm(const Layout& layout) {
    const auto patience = std::clamp<Duration>(options_.timeout, 2s, kConfirmation);
    options_.expect(patience);
    store_.append(key("confirmed"), join(self_.rank, " "));
    if (store_.add(key("confirmations"), 1) == self_.world_size) store_.claim(key("outcome"), kAllConfirmed);
    auto outcome = await("outcome", Clock::now() + patience);
    if (!outcome) outcome = store_.claim(key("outcome"), judge_confirmations(layout));
    if (*outcome == kAllConfirmed) return;
    gave_up_ = true;
    decode_verdict(*outcome);
    throw Refusal("Something else writes to the roll call's store; give this job its own MASTER_PORT.");
  }

  std::string judge_confirmations(const Layout& layout) {
    const auto words = split(store_.get(key("confirmed"), 0s).value_or(""), " ");
    const std::set<std::string> confirmed(words.begin(), words.end());
    std::vector<int> silent(self_.world_size);
    std::iota(silent.begin(), silent.end(), 0);
    std::erase_if(silent, [&](int rank) { return confirmed.contains(std::to_string(rank)); });
    if (silent.empty()) return kAllConfirmed;
    return encode_refusal(join("Lost during the roll call: ", describe_ranks(silent),
                               silent.size() > 1 ? ", the first" : "", " on ",
                               layout.hosts[layout.seats[silent[0]].node],
                               ". Whoever is lost arrived, and then died or froze; see its output."));
  }

  // The store dies with the process that serves it, and the door closes with its keeper. So those two stay
  // until the others have the verdict, even others that have yet to arrive.
  void leave(const Refusal* refusal) {
    const bool refused = refusal != nullptr;
    const auto patience = std::min<Duration>(gave_up_ ? 2s : kLinger, options_.timeout);
    options_.expect(patience + options_.settle);
    try {
      store_.add(key("departures"), 1);
      if (!options_.serves_store && !keeps_door_) return;
      if (refused && !gave_up_) options_.sleep(options_.settle);
      const std::int64_t expected = refused ? expected_after_refusal() : self_.world_size;
      const auto all_left = [&] {
        if (refused) keep_door();
        return store_.add(key("departures"), 0) >= expected;
      };
      const auto end = Clock::now() + patience;
      if (refused && !gave_up_ && !poll(std::min(end, Clock::now() + 2s), all_left)) {
        options_.log(join("Staying a moment to tell those that have yet to arrive: ", refusal->what()));
      }
      poll(end, all_left);
    } catch (const StoreLost&) {
      // The verdict stands: whoever served the store has left with it.
    }
  }

  std::int64_t expected_after_refusal() {
    try {
      const auto present = members();
      std::int64_t expected = std::ssize(present);
      if (gave_up_) return expected;
      for (const Member& member : present) expected = std::max<std::int64_t>(expected, member.world_size);
      return expected;
    } catch (const Refusal&) {
      return self_.world_size;
    }
  }

  Store& store_;
  const Member& self_;
  const RollCallOptions& options_;
  std::int64_t round_ = 0;
  std::string prefix_ = "cgx/0/";
  Reminder reminder_;
  bool watches_;
  bool keeps_door_ = false;
  bool gave_up_ = false;  // on somebody, who is then not worth staying for
};

}  // namespace

Roll call_roll(Store& store, const Member& self, const RollCallOptions& options) {
  return RollCall(store, self, options).run();
}

bool Reminder::is_due() {
  if (Clock::now() < next_) return false;
  interval_ = std::min(interval_ * 2, 60s);
  next_ = Clock::now() + interval_;
  return true;
}

std::string describe(Duration duration) {
  return join(std::chrono::duration<double>(duration).count(), " s");
}

}  // namespace cgx::environments
