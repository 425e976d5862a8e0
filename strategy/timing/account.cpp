#include "strategy/timing/account.h"

#include <algorithm>

namespace cgx::strategy {
namespace {

constexpr std::int64_t kStepsInOneCall = 4;
constexpr double kNotYetKnown = -1;  // in place of the steps, while a GPU has yet to get there

}  // namespace

Account::Account(Subteam ranks, int shard, at::Device device, Listener listener)
    : ranks_(std::move(ranks)),
      shard_(shard),
      device_(device),
      stream_(device.is_cpu() ? std::nullopt : std::optional(group::current_stream(device))),
      listener_(std::move(listener)),
      breakdown_(ranks_.membership()),
      logged_(breakdown_) {
  marks_.push_back({Instant(device_), activity_});
}

Account::Activity Account::turn_to(Activity activity) {
  const std::scoped_lock lock(mutex_);
  const Activity before = activity_;
  if (activity != before) add({Instant(device_), activity});
  return before;
}

void Account::end_step(std::int64_t steps, int bits) {
  const std::scoped_lock lock(mutex_);
  unsent_.push_back({.steps = kNotYetKnown});
  ++unread_;
  add({Instant(device_), Activity::kCompute, steps, bits, std::exchange(samples_, 0)});
}

double Account::take_pace(std::int64_t samples) {
  const std::scoped_lock lock(mutex_);
  samples_ += samples;
  read_marks();
  return std::exchange(pace_, 0);
}

void Account::begin_wait() {
  const std::scoped_lock lock(mutex_);
  // FSDP waits on streams of its own, beside the one that computes.
  const bool holds_up =
      activity_ <= Activity::kData && (!stream_ || group::current_stream(device_) == *stream_);
  interrupted_.push_back(holds_up ? std::optional(activity_) : std::nullopt);
  if (holds_up) add({Instant(device_), Activity::kOtherWait});
}

void Account::end_wait() noexcept {
  const std::scoped_lock lock(mutex_);
  const std::optional<Activity> before = interrupted_.back();
  interrupted_.pop_back();
  if (!before) return;
  try {
    add({Instant(device_), *before});
  } catch (const std::exception&) {
    activity_ = *before;  // the device has failed, as the program's next use of it will say
  }
}

void Account::add(Mark mark) {
  activity_ = mark.next;
  marks_.push_back(std::move(mark));
  read_marks();
}

void Account::read_marks() {
  for (; marks_.size() > 1 && marks_[0].instant.has_passed() && marks_[1].instant.has_passed();
       marks_.pop_front()) {
    const Mark& end = marks_[1];
    const double seconds = std::max(0.0, marks_[0].instant.seconds_until(end.instant));
    const Activity activity = marks_[0].next;
    if (activity != Activity::kEvaluation) open_.total += seconds;
    if (activity == Activity::kData) open_.data += seconds;
    if (activity == Activity::kGradientWait) open_.gradient_wait += seconds;
    if (activity == Activity::kOtherWait) open_.other_waits += seconds;
    if (end.ends_steps == 0) continue;

    // The first step has no beginning that the ranks share, and all the start's costs.
    const bool is_first = !std::exchange(has_ended_a_step_, true);
    const double work = open_.total - open_.gradient_wait - open_.other_waits;
    if (!is_first && end.samples > 0) pace_ = work / static_cast<double>(end.samples);
    open_.steps = is_first ? 0 : static_cast<double>(end.ends_steps);
    open_.bits = end.bits;
    open_.shard = shard_;
    *(unsent_.end() - unread_) = open_;
    --unread_;
    open_ = {};
  }
}

void Account::share() {
  receive();
  std::unique_lock lock(mutex_);
  const bool is_due = std::ssize(unsent_) >= kStepsInOneCall;
  lock.unlock();
  if (is_due) send(kStepsInOneCall);
}

void Account::share_all() {
  receive();
  Instant(device_).wait();
  if (!unsent_.empty()) send(std::ssize(unsent_));
  receive();
}

void Account::send(std::int64_t count) {
  std::unique_lock lock(mutex_);
  read_marks();
  const std::vector<StepTimes> times(unsent_.begin(), unsent_.begin() + count);
  lock.unlock();
  sharing_ = ranks_.team->exchange(ranks_.scope, "with the times of the last steps", to_blob(times));
}

void Account::receive() {
  if (!sharing_) return;
  std::vector<std::vector<StepTimes>> steps;  // each with a column for each rank
  for (const std::vector<StepTimes>& own : read_all<std::vector<StepTimes>>(*std::exchange(sharing_, {}))) {
    steps.resize(own.size());
    for (std::size_t step = 0; step < own.size(); ++step) steps[step].push_back(own[step]);
  }
  for (const std::vector<StepTimes>& ranks : steps) {
    // It is then sent again.
    if (std::ranges::count(ranks, kNotYetKnown, &StepTimes::steps) > 0) return;
    {
      const std::scoped_lock lock(mutex_);
      unsent_.pop_front();
    }
    listener_(ranks[0].bits, breakdown_.add(ranks));
  }
}

Statistics::Metrics Account::take_metrics() {
  const Breakdown latest = breakdown_.since(logged_);
  if (latest.steps() == 0) return {};
  logged_ = breakdown_;
  const Breakdown::Seconds mean = latest.mean();
  return {{"cgx/data_seconds", mean.data},
          {"cgx/compute_seconds", mean.compute},
          {"cgx/link_seconds", mean.link},
          {"cgx/straggler_seconds", mean.wait},
          {"cgx/wait_seconds", latest.of(0).link + latest.of(0).wait},
          {"cgx/slowest_rank", latest.membership().members[latest.slowest()].global_rank}};
}

}  // namespace cgx::strategy
