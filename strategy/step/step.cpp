#include "strategy/step/step.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "base/hash.h"

namespace cgx::strategy {

std::vector<std::vector<double>> Step::poll(const std::string& place, const std::vector<double>& numbers) {
  return read_all<std::vector<double>>(*team_->exchange(Team::Scope::kWorld, place, to_blob(numbers)));
}

Step::Loaders Step::start_loader(const std::string& place, double length, bool is_predictable) {
  double least = length;
  double most = length;
  bool are_sure = true;
  for (const std::vector<double>& each : poll(place, {length, is_predictable ? 1.0 : 0.0})) {
    least = std::min(least, each.at(0));
    most = std::max(most, each.at(0));
    are_sure &= each.at(1) != 0 && std::isfinite(each.at(0));
  }
  return {most, team_->size() > 1 && (!are_sure || least < most), !are_sure || (least == 0 && most > 0)};
}

Step::Deal Step::draw(Supply own, bool is_first, bool is_amid_step) {
  const Team::ExchangePtr exchange = team_->exchange(Team::Scope::kWorld, "before a batch", to_blob(own));
  if (own == Supply::kBatch && !is_first) return {own, std::nullopt};
  const std::vector<Supply> all = read_all<Supply>(*exchange);
  const auto [least, most] = std::ranges::minmax(all);
  if (most == Supply::kNothing && is_amid_step) return {Supply::kLastBatch, std::nullopt};
  if (!is_first || least > Supply::kNothing || most == Supply::kNothing) return {most, std::nullopt};
  return {most, static_cast<int>(std::ranges::find(all, most) - all.begin())};
}

void Step::set_apart(bool is_apart) {
  // A neighbour may be waiting for a metric that this rank has not logged.
  if (scope_ == Team::Scope::kHost && !is_apart) team_->exchange(scope_, "after a batch", {});
  scope_ = is_apart ? Team::Scope::kHost : Team::Scope::kWorld;
}

void Step::begin_batch(std::optional<std::int64_t> share) {
  share_ = share;
  is_void_ = false;
  if (std::exchange(is_weight_used_, false)) forget_weight();
}

void Step::weigh(std::optional<double> weight) {
  if (weight) check_weight(*weight);
  batch_ = {.weight = weight, .is_on_device = !weight};
  is_weight_used_ = false;
}

Weights::Batch Step::batch() const {
  const bool is_weighed = batch_.weight || batch_.is_on_device;
  if (share_ == 0 || (share_ && !is_weighed)) return {.weight = static_cast<double>(*share_)};
  return batch_;
}

void Step::note_metric(const std::string& name) {
  metrics_ = static_cast<std::int64_t>(static_cast<std::uint64_t>(metrics_) + hash_of(name));
}

Step::Scales Step::before_backward(bool averages, double pace) {
  const Weights::Batch own = batch();
  is_weight_used_ = true;
  work_of_turns_ = 0;
  is_void_ = false;
  const bool is_apart = scope_ == Team::Scope::kHost;
  if (std::exchange(was_apart_, is_apart) && !is_apart) weights_.reset_unit();
  weights_.add(own);
  unsent_work_ += own.weight.value_or(own.is_on_device ? weights_.unit() : 1);
  double gradients = 1;
  if (averages) {
    send_step(pace);
    if (!weights_.has_agreed_on_unit()) {
      receive(true);
      gradients = weights_.agree_on_unit();
    }
  }
  return {own.weight.value_or(1) / weights_.unit(), gradients, own.is_on_device};
}

Step::Mean Step::after_backward(std::optional<std::int64_t> divisor) {
  receive(true);
  const auto& [load, first_rank] = weights_.total();
  if (load.passes > 0 && load.without_graph == load.passes) {
    throw std::runtime_error(
        "cgx: no rank's loss requires a gradient, so this step would train nothing. Look for a detach(), an "
        "item() or a no_grad() on the way to it. To skip a batch, return None from training_step");
  }
  is_void_ = load.skipped == load.passes;
  return {weights_.numerator(divisor), load.weight, load.is_on_device, first_rank.value_or(0)};
}

void Step::end_step() {
  receive(true);
  weights_.end_step();
}

std::optional<double> Step::end_turn(std::int64_t model, std::int64_t optimizer,
                                     const std::vector<std::int64_t>& own) {
  if (std::ranges::count(own, optimizer) == 0) return std::nullopt;
  std::set<std::int64_t>& taken = turns_[model];
  const bool is_second = !taken.insert(optimizer).second;
  if (!is_second && !std::ranges::all_of(own, [&](std::int64_t each) { return taken.contains(each); }))
    return std::nullopt;
  turns_.erase(model);
  return work_of_turns_ += take_work();
}

Wishes Step::end_batch(bool has_stepped, bool are_hosts_in_touch) {
  metrics_ = 0;
  if (!are_hosts_in_touch) return 0;
  if (has_stepped) receive(false);
  const bool is_any_heard = has_stepped && heard_ != 0;
  const Wishes own = wishes_;
  send(Team::Scope::kWorld, "after a batch", {.wishes = own});
  if (is_any_heard) return grant();
  if (own == 0) return 0;
  Wishes of_all = own;
  for (const Record& record : read_all<Record>(*unread_.back().exchange)) of_all &= record.wishes;
  return of_all != 0 ? grant() : 0;
}

Wishes Step::boundary(const std::string& place) {
  send(Team::Scope::kWorld, place, {.wishes = wishes_, .metrics = std::exchange(metrics_, 0)}, true);
  return grant();
}

Wishes Step::grant() {
  receive(false);
  const Wishes granted = std::exchange(heard_, 0);
  wishes_ &= ~granted;
  granted_ |= granted;
  return granted;
}

Wishes Step::take_actions(Moment moment, bool has_stepped) {
  constexpr Wishes kLasting = kTerminate | kRegroup;  // each ends this Step, where the program is able to
  Wishes actions = granted_ & kTerminate;
  if (has_stepped) {
    const Wishes granted = std::exchange(granted_, granted_ & kLasting);
    actions = granted & (kLasting | kRescue | ((granted & kHasRequeued) != 0 ? 0 : Wishes{kRequeue}));
  }
  // A validation belongs to its step, and a rank that returns needs an epoch to join.
  if (moment == Moment::kBeforeValidation) return actions & ~kLasting;
  return moment == Moment::kAfterEpoch ? actions & ~Wishes{kRegroup} : actions;
}

void Step::send_step(double pace) {
  const bool is_world = scope_ == Team::Scope::kWorld;
  send(scope_, "before a backward pass",
       {.wishes = is_world ? wishes_.load() : 0,
        .load = weights_.take_load(),
        .work = std::exchange(unsent_work_, 0),
        .pace = pace,
        .metrics = std::exchange(metrics_, 0)});
}

void Step::send(Team::Scope scope, const std::string& place, Record record, bool is_rare) {
  if (scope == Team::Scope::kWorld) record.place = places_.take_changes(is_rare);
  unread_.push_back({team_->exchange(scope, place, to_blob(record)), scope, record.load.passes > 0});
}

// With `only_loads`, this does not wait for other hosts while they train apart.
void Step::receive(bool only_loads) {
  const auto last_load = std::ranges::find(unread_.rbegin(), unread_.rend(), true, &Sent::has_loads);
  const auto end = only_loads ? last_load.base() : unread_.end();
  const auto is_left = [&](const Sent& sent) { return only_loads && sent.scope != last_load->scope; };
  std::deque<Sent> left;
  for (auto sent = unread_.begin(); sent != unread_.end(); ++sent) {
    if (sent >= end || is_left(*sent)) {
      left.push_back(*sent);
      continue;
    }
    const std::vector<Record> records = read_all<Record>(*sent->exchange);
    for (const Record& record : records) {
      heard_ |= record.wishes;
      metrics_differ_ |= record.metrics != records[0].metrics;
    }
    if (sent->scope == Team::Scope::kWorld) places_.count(records);
    if (!sent->has_loads) continue;
    weights_.count(records);
    paces_.clear();
    for (const Record& record : records) {
      paces_.push_back(record.pace);
      work_ += record.work / static_cast<double>(records.size());
    }
  }
  unread_ = std::move(left);
}

}  // namespace cgx::strategy
