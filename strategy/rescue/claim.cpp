#include "strategy/rescue/claim.h"

#include <algorithm>
#include <mutex>
#include <thread>

#include "base/deadline.h"
#include "strategy/rescue/files.h"

namespace cgx::strategy {
namespace {

constexpr int kSignsToAwait = 6;

std::vector<std::string> gather_texts(Team& team, const std::string& own) {
  return read_all<std::string>(
      *team.exchange(Team::Scope::kWorld, "in the claim to the rescue_dir", to_blob(own)));
}

}  // namespace

struct Claim::Beacon {
  std::mutex mutex;
  bool is_on = true;
};

Claim::Claim(std::shared_ptr<Team> team, std::filesystem::path directory, const std::string& job,
             std::chrono::milliseconds time_between_signs)
    : team_(std::move(team)),
      rank_(team_->rank()),
      directory_(std::move(directory)),
      owner_(directory_ / ".owner"),
      time_between_signs_(time_between_signs),
      job_(std::ranges::max(gather_texts(*team_, job))) {  // a rank that returns has none
  const bool is_new = job_.empty();
  if (is_new) job_ = gather_texts(*team_, random_token())[0];

  const std::filesystem::path card = directory_ / concat(".rank-", job_, "-", rank_);
  std::error_code error;
  std::filesystem::create_directories(directory_, error);
  if (!error && !write_text(card, "")) error.assign(errno, std::generic_category());
  try {
    refuse_on_all(error ? concat("rank ", rank_, " cannot write there (", error.message(),
                                 "). Choose a directory in which every rank can")
                        : "");
    find_ranks();
    const bool is_taken = is_new && lower_ranks().empty() && is_owner_alive();
    refuse_on_all(is_taken ? "another job is using it. Give each job a directory of its own" : "");
  } catch (...) {
    clear_away(card);
    throw;
  }
  clear_away(card);
  if (lower_ranks().empty()) show_life();
}

std::vector<int> Claim::lower_ranks() const {
  return {ranks_.begin(), std::ranges::lower_bound(ranks_, rank_)};
}

void Claim::refuse_on_all(const std::string& reason) const {
  for (const std::string& each : gather_texts(*team_, reason)) {
    if (!each.empty())
      throw std::invalid_argument("rescue_dir='" + directory_.string() + "' cannot be used: " + each);
  }
}

void Claim::release() {
  if (const std::shared_ptr<Beacon> beacon = std::exchange(beacon_, nullptr)) {
    const std::scoped_lock lock(beacon->mutex);
    beacon->is_on = false;
  }
  if (text_of(owner_).starts_with(job_)) clear_away(owner_);
}

void Claim::find_ranks() {
  const std::string prefix = ".rank-" + job_ + "-";
  for (const std::string& name : names_in(directory_)) {
    const auto rank = name.starts_with(prefix) ? to_integer(name.substr(prefix.size())) : std::nullopt;
    if (rank) ranks_.push_back(static_cast<int>(*rank));
  }
  std::ranges::sort(ranks_);
}

bool Claim::is_owner_alive() const {
  std::string first;
  bool has_changed = false;
  poll_until(Deadline(kSignsToAwait * time_between_signs_), [&] {
    const std::string now = text_of(owner_);  // which is empty for a moment at each sign
    if (first.empty()) first = now;
    has_changed = !now.empty() && now != first;
    return has_changed || !is_there(owner_);
  });
  return has_changed;
}

// A full disk is reported when a rescue meets it. The thread is never joined, so a forked process can exit.
void Claim::show_life() {
  beacon_ = std::make_shared<Beacon>();
  write_text(owner_, job_ + " 0");
  std::thread([held = std::weak_ptr(beacon_), owner = owner_, job = job_, pause = time_between_signs_] {
    for (std::int64_t count = 1;; ++count) {
      std::this_thread::sleep_for(pause);
      const std::shared_ptr<Beacon> beacon = held.lock();
      if (!beacon) return;
      const std::scoped_lock lock(beacon->mutex);
      if (beacon->is_on) write_text(owner, concat(job, " ", count));
    }
  }).detach();
}

}  // namespace cgx::strategy
