#include "strategy/gradients/bit_chooser.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/text.h"
#include "ops/codec/settings.h"

namespace cgx::strategy {
namespace {

constexpr int kDefault = Rules::kDefaultBits;

// In this order, the times that could rule a setting out have arrived by its turn. The default runs first and
// last, as a run's first steps are slow, and so that no single busy spell makes it look bad.
constexpr std::array kTrials = {kDefault, 8, 2, 3, codec::kExactBits, kDefault};
constexpr std::size_t kStepsOfTrial = 4;
constexpr std::size_t kStepsOfChange = 8;
// A link that was hidden behind the backward pass can get faster unseen.
constexpr std::int64_t kStepsBetweenTrials = 1000;

// Shares of a step.
constexpr double kTolerance = 0.02;
constexpr double kClearGain = 0.1;
constexpr double kChange = 0.1;
constexpr double kHopeless = 0.4;

// Of a setting's steps, from the least to the greatest.
template <typename Part>
std::vector<double> sorted(const std::map<int, std::deque<Breakdown::Seconds>>& samples, int bits,
                           Part part) {
  std::vector<double> values;
  if (!samples.contains(bits)) return values;
  for (const Breakdown::Seconds& each : samples.at(bits)) values.push_back(std::invoke(part, each));
  std::ranges::sort(values);
  return values;
}

std::optional<double> median_of(const std::vector<double>& sorted) {
  return sorted.empty() ? std::nullopt : std::optional(sorted[(sorted.size() - 1) / 2]);
}

// The figures are those of docs/accuracy.md.
std::string cost_of(int bits) {
  if (bits >= kDefault) return "";
  return ". That costs accuracy: in our runs, 2 bits cost up to 1.3 % of held-out loss, and 4 bits up to 0.3 "
         "%";
}

}  // namespace

std::optional<double> BitChooser::link_at(int bits) const {
  return median_of(sorted(samples_, bits, &Breakdown::Seconds::link));
}

std::optional<double> BitChooser::step_at(int bits) const {
  return median_of(sorted(samples_, bits, &Breakdown::Seconds::total));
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
  notice_ =
      concat("cgx: bits=\"auto\" goes on with the checkpoint's ", choice.bits, " bits", cost_of(choice.bits));
}

bool BitChooser::is_worth_trying(int bits) const {
  const std::optional<double> link = link_at(kDefault);
  if (!link) return true;
  const double step = step_at(kDefault).value_or(0);
  if (bits == codec::kExactBits) return one_host_ || link_at(8).value_or(0) - *link < kHopeless * step;
  return bits >= kDefault || *link >= kClearGain * step;
}

// Noise only adds time. So the best step of the one is held against all but the worst of the other.
bool BitChooser::gains_clearly(int from, int to) const {
  const std::vector<double> before = sorted(samples_, from, &Breakdown::Seconds::link);
  const std::vector<double> after = sorted(samples_, to, &Breakdown::Seconds::link);
  return !before.empty() && after.size() > 1 &&
         before.front() - after[after.size() - 2] >= kClearGain * step_at(from).value_or(0);
}

int BitChooser::next_bits() {
  ++steps_;
  const int usual = choice_ ? choice_->bits : kDefault;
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
    if (latest.size() > kStepsOfChange) latest.pop_front();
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
  int chosen = kDefault;
  for (const int bits : {3, 2}) {
    if (gains_clearly(chosen, bits)) chosen = bits;
  }
  double allowed = link(chosen);
  for (const auto& [bits, _] : samples_) {
    if (bits > chosen) allowed = std::min(allowed, link(bits));
  }
  allowed += kTolerance * step_at(chosen).value_or(0);
  std::vector<std::string> times;
  for (const auto& [bits, _] : samples_) {
    if (bits > chosen && link(bits) <= allowed) chosen = bits;
    times.push_back(concat(describe_seconds(link(bits)), " at ", bits));
  }
  if (!choice_ || choice_->bits != chosen) {
    notice_ = concat("cgx: bits=\"auto\" chose ", chosen, " bits. A step waited for the link ", join(times),
                     cost_of(chosen), ". To keep that choice, pass ",
                     chosen == kDefault ? "no bits" : concat("bits=", chosen));
  }
  choice_ = {chosen, link(chosen)};
  samples_.clear();
  is_trying_ = false;
}

}  // namespace cgx::strategy
