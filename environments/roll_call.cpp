#include "environments/roll_call.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/gather.h"
#include "base/record.h"

namespace cgx::environments {
namespace {

using namespace std::chrono_literals;

constexpr Duration kConfirmation = 30s;
constexpr Duration kLinger = 15s;
constexpr Duration kWatchersHeadStart = 1s;
constexpr const char* kAllConfirmed = "confirmed";

[[noreturn]] void refuse_foreign_bytes() {
  throw Refusal(
      "The roll call's store holds bytes that this version of lightning-cgx did not write. Install the "
      "same version on every host, and give this job its own MASTER_PORT.");
}

class RollCall {
 public:
  RollCall(Store& store, const Report& self, const RollCallOptions& options, Progress& progress)
      : store_(store), self_(self), options_(options), progress_(progress), watches_(options.serves_store) {}

  RollCallResult run() {
    if (options_.store_is_reused) enter_round();
    try {
      JobLayout layout = read_verdict(send_report());
      check_own_placement(layout);
      confirm(layout);
      leave(nullptr);
      return {std::move(layout), prefix_ + "group"};
    } catch (const Refusal& refusal) {
      leave(&refusal);
      throw;
    }
  }

 private:
  std::string key(std::string_view name) const { return concat(prefix_, name); }
  std::vector<Report> reports() { return read_reports(store_.get(key("reports")).value_or("")); }

  // Returns the verdict that counts, which is the first.
  std::string publish(std::string_view name, const Verdict& verdict) {
    return store_.claim(key(name), to_record(verdict));
  }

  void enter_round() {
    Round& round = round_.emplace(store_, self_.rank);
    watches_ = watches_ || opens_round_;
    const auto is_admitted = [&] {
      if (reminder_.is_due()) progress_.log("Waiting for rank 0 to open the roll call.");
      prefix_ = round.poll();
      return !prefix_.empty();
    };
    if (!progress_.poll(options_.deadline, is_admitted))
      throw absence(concat("rank 0 of ", self_.world_size));
  }

  void admit_others() {
    if (opens_round_ && round_) round_->poll();
  }

  // Returns the verdict.
  std::string send_report() {
    const std::string entry = to_record(self_);
    store_.append(key("reports"), entry);
    const std::string first_entry = store_.claim(key("first"), entry);
    const bool has_rank = store_.claim(key(concat("rank/", self_.rank)), entry) == entry;
    watches_ = watches_ || first_entry == entry;
    try {
      const auto first = read_reports(first_entry);
      if (!has_rank || !self_.problem.empty() || first.size() != 1 ||
          first[0].world_size != self_.world_size || first[0].format_version != self_.format_version) {
        check_agreement(reports());
      }
      if (store_.add(key("arrivals"), 1) == self_.world_size) {
        progress_.sleep(options_.settle);
        return publish("verdict", arrange(reports()));
      }
    } catch (const Refusal& refusal) {
      // A process that comes after the verdict is refused alone: the job may be training by now.
      publish("verdict", refusal.what());
      throw;
    }
    if (const auto verdict = await("verdict", options_.deadline)) return *verdict;
    gave_up_ = true;
    const auto present = reports();
    if (std::ssize(present) >= self_.world_size) return publish("verdict", arrange(present));
    const Refusal refusal = absence(describe_absent(present, self_.world_size, options_.hosts));
    return publish("verdict", refusal.what());
  }

  std::optional<std::string> await(std::string_view name, const Deadline& deadline) {
    if (!watches_) return store_.get(key(name), deadline.left() + kWatchersHeadStart);
    std::optional<std::string> value;
    progress_.poll(deadline, [&] {
      if (name == "verdict") admit_others();
      if (name == "verdict" && reminder_.is_due()) log_absent();
      value = store_.get(key(name));
      return value.has_value();
    });
    return value;
  }

  void log_absent() {
    const auto present = reports();
    if (std::ssize(present) >= self_.world_size) return;
    progress_.log(concat("Waiting for ", describe_absent(present, self_.world_size, options_.hosts), "."));
  }

  Refusal absence(const std::string& who) const {
    return Refusal(
        "Missing from the roll call after ", describe_duration(options_.deadline.timeout()), ": ", who,
        ". Whoever is missing never started, failed early (see its output) or cannot reach the main host. ",
        options_.advice, options_.advice.empty() ? "" : " ",
        "To wait longer, pass CgxEnvironment(timeout=...).");
  }

  void check_own_placement(const JobLayout& layout) const {
    if (std::ssize(layout.placements) == self_.world_size) {
      const Placement& placement = layout.placements[self_.rank];
      const bool has_device = self_.gpus.empty()
                                  ? placement.device == kNone
                                  : std::ranges::count(self_.gpus, placement.device, &Gpu::index) > 0;
      if (has_device && layout.hosts[placement.node] == self_.host) return;
    }
    throw Refusal("The roll call's verdict has no place for rank ", self_.rank, " on ", self_.host,
                  ". Something else writes to its store; give this job its own MASTER_PORT.");
  }

  void confirm(const JobLayout& layout) {
    const auto timeout = std::clamp<Duration>(options_.deadline.timeout(), 2s, kConfirmation);
    progress_.expect(timeout + kFrozenStoreMargin);
    store_.append(key("confirmed"), concat(self_.rank, " "));
    if (store_.add(key("confirmations"), 1) == self_.world_size) store_.claim(key("outcome"), kAllConfirmed);
    auto outcome = await("outcome", Deadline(timeout));
    if (!outcome) outcome = store_.claim(key("outcome"), judge_confirmations(layout));
    if (*outcome == kAllConfirmed) return;
    gave_up_ = true;
    read_verdict(*outcome);
    throw Refusal("Something else writes to the roll call's store; give this job its own MASTER_PORT.");
  }

  std::string judge_confirmations(const JobLayout& layout) {
    const auto words = split(store_.get(key("confirmed")).value_or(""), " ");
    const std::set<std::string> confirmed(words.begin(), words.end());
    std::vector<int> silent(self_.world_size);
    std::iota(silent.begin(), silent.end(), 0);
    std::erase_if(silent, [&](int rank) { return confirmed.contains(std::to_string(rank)); });
    if (silent.empty()) return kAllConfirmed;
    return to_record<Verdict>(concat("Lost during the roll call: ", describe_ranks(silent),
                                     silent.size() > 1 ? ", the first" : "", " on ",
                                     layout.hosts[layout.placements[silent[0]].node],
                                     ". Whoever is lost arrived, and then died or froze; see its output."));
  }

  // The store dies with the process that serves it, and only rank 0 admits to a round. So those two stay
  // until the others have the verdict, even others that have yet to arrive.
  void leave(const Refusal* refusal) {
    const bool refused = refusal != nullptr;
    const auto timeout = std::min<Duration>(gave_up_ ? 2s : kLinger, options_.deadline.timeout());
    progress_.expect(timeout + options_.settle + kFrozenStoreMargin);
    try {
      store_.add(key("departures"), 1);
      if (!options_.serves_store && !opens_round_) return;
      if (refused && !gave_up_) progress_.sleep(options_.settle);
      const std::int64_t expected = refused ? expected_after_refusal() : self_.world_size;
      const auto all_left = [&] {
        if (refused) admit_others();
        return store_.add(key("departures"), 0) >= expected;
      };
      const Deadline end(timeout);
      if (refused && !gave_up_ && !progress_.poll(Deadline(std::min<Duration>(timeout, 2s)), all_left)) {
        progress_.log(concat("Staying a moment to tell those that have yet to arrive: ", refusal->what()));
      }
      progress_.poll(end, all_left);
    } catch (const StoreLost&) {
      // The verdict stands: whoever served the store has left with it.
    }
  }

  std::int64_t expected_after_refusal() {
    try {
      const auto present = reports();
      std::int64_t expected = std::ssize(present);
      if (gave_up_) return expected;
      for (const Report& report : present) expected = std::max<std::int64_t>(expected, report.world_size);
      return expected;
    } catch (const Refusal&) {
      return self_.world_size;
    }
  }

  Store& store_;
  const Report& self_;
  const RollCallOptions& options_;
  Progress& progress_;
  const bool opens_round_ = options_.store_is_reused && self_.rank == 0;
  std::optional<Round> round_;
  std::string prefix_ = "cgx/0/";
  Reminder reminder_{5s};
  bool watches_;
  bool gave_up_ = false;  // on somebody, who is then not worth staying for
};

}  // namespace

RollCallResult call_roll(Store& store, const Report& self, const RollCallOptions& options,
                         Progress& progress) {
  return RollCall(store, self, options, progress).run();
}

std::vector<Report> read_reports(std::string_view bytes) {
  std::vector<Report> reports;
  try {
    while (std::optional<Report> report = take_record<Report>(bytes)) reports.push_back(std::move(*report));
  } catch (const MalformedRecord&) {
    refuse_foreign_bytes();
  }
  if (!bytes.empty()) refuse_foreign_bytes();
  return reports;
}

JobLayout read_verdict(std::string_view bytes) {
  try {
    auto verdict = from_record<Verdict>(bytes);
    if (const auto* refusal = std::get_if<std::string>(&verdict)) throw Refusal(*refusal);
    return std::get<JobLayout>(std::move(verdict));
  } catch (const MalformedRecord&) {
    refuse_foreign_bytes();
  }
}

}  // namespace cgx::environments
