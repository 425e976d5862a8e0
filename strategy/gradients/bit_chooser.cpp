#include "strategy/gradients/bit_chooser.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/text.h"
#include "ops/codec/settings.h"

namespace cgx::strategy {
namespace {

// In this order, the times that could rule a setting out have arrived by its turn. The first runs twice as
// long, as a run's first steps are slow.
constexpr std::array kTrials = {BitChooser::kFirstBits, BitChooser::kFirstBits, 8, 2, codec::kExactBits, 3};
constexpr std::size_t kStepsOfTrial = 4;
constexpr std::size_t kStepsOfChange = 8;
// A link that was hidden behind the backward pass can get faster unseen.
constexpr std::int64_t kStepsBetweenTrials = 1000;

// Shares of a step.
constexpr double kTolerance = 0.02;
constexpr double kChange = 0.1;
constexpr double kHopeless = 0.4;

template <typename Part>
std::optional<double> median_of(const std::map<int, std::deque<Breakdown::Seconds>>& samples, int bits,
                                Part part) {
  const auto found = samples.find(bits);
  if (found == samples.end()) return std::nullopt;
  std::vector<double> values;
  for (const Breakdown::Seconds& each : found->second) values.push_back(std::invoke(part, each));
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

}  // namespace

std::optional<double> BitChooser::link_at(int bits) const {
  return median_of(samples_, bits, &Breakdown::Seconds::link);
}

std::optional<double> BitChooser::step_at(int bits) const {
  return median_of(samples_, bits, &Breakdown::Seconds::total);
}

void BitChooser::begin_trials() {
  for (const int bits : kTrials) plan_.insert(plan_.end(), kStepsOfTrial, bits);
  samples_.clear();
  is_trying_ = true;
}

void BitChooser::resume(const Choice& choice) {
  choice_ = choice;
  plan_.clear();
  samples_.clear();
  is_trying_ = false;
  notice_ = concat("cgx: bits=\"auto\" goes on with the checkpoint's ", choice.bits, " bits");
}

bool BitChooser::is_worth_trying(int bits) const {
  const std::optional<double> link = link_at(kFirstBits);
  if (!link) return true;
  const double step = step_at(kFirstBits).value_or(0);
  if (bits == codec::kExactBits) return one_host_ || link_at(8).value_or(0) - *link < kHopeless * step;
  return bits >= kFirstBits || *link - (bits == 3 ? link_at(2).value_or(0) : 0) > kTolerance * step;
}

int BitChooser::next_bits() {
  ++steps_;
  const int usual = choice_ ? choice_->bits : kFirstBits;
  if (!is_trying_ && usual != codec::kExactBits && steps_ - last_trial_ > kStepsBetweenTrials) begin_trials();
  while (!plan_.empty() && plan_.size() % kStepsOfTrial == 0 && !is_worth_trying(plan_.front()))
    plan_.erase(plan_.begin(), plan_.begin() + kStepsOfTrial);
  if (plan_.empty()) return usual;
  last_trial_ = steps_;
  const int bits = plan_.front();
  plan_.pop_front();
  return bits;
}

void BitChooser::observe(int bits, const std::optional<Breakdown::Seconds>& seconds) {
  ++observed_;
  if (seconds) {
    std::deque<Breakdown::Seconds>& latest = samples_[bits];
    latest.push_back(*seconds);
    if (latest.size() > (is_trying_ ? kStepsOfTrial : kStepsOfChange)) latest.pop_front();
  }
  if (is_trying_) {
    if (plan_.empty() && observed_ >= last_trial_) choose();
    return;
  }
  if (!seconds || !choice_ || bits != choice_->bits || samples_[bits].size() < kStepsOfChange) return;
  const double link = link_at(bits).value_or(0);
  const auto [less, more] = std::minmax(link, choice_->link_seconds);
  if (more > 1.5 * less && more - less > kChange * step_at(bits).value_or(0)) begin_trials();
}

void BitChooser::choose() {
  const auto link = [&](int bits) { return link_at(bits).value_or(0); };
  const int fastest =
      std::ranges::min_element(samples_, {}, [&](const auto& each) { return link(each.first); })->first;
  const double allowed = link(fastest) + kTolerance * step_at(fastest).value_or(0);
  int chosen = fastest;
  std::vector<std::string> times;
  for (const auto& [bits, _] : samples_) {
    if (link(bits) <= allowed) chosen = bits;
    times.push_back(concat(describe_seconds(link(bits)), " at ", bits));
  }
  if (!choice_ || choice_->bits != chosen) {
    notice_ = concat("cgx: bits=\"auto\" chose ", chosen, " bits. A step waited for the link ", join(times),
                     ". To keep that choice, pass bits=", chosen);
  }
  choice_ = {chosen, link(chosen)};
  samples_.clear();
  is_trying_ = false;
}

}  // namespace cgx::strategy
