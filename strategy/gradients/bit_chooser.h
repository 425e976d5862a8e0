#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "strategy/gradients/rules.h"
#include "strategy/timing/breakdown.h"

namespace cgx::strategy {

// Finds the most exact setting that does not hold a step up, by training a few steps with each. It goes by
// the time on the link, which varies far less than a step's. All ranks give it the same times, so all choose
// alike. Bits below the default's cost accuracy, so only a gain that noise cannot explain buys them.
class BitChooser {
 public:
  struct Choice {
    int bits = 0;
    double link_seconds = 0;  // when it was made
  };

  explicit BitChooser(bool one_host) : one_host_(one_host) { begin_trials(); }

  // Call this once for each step.
  int next_bits();
  // And this some steps later, in the same order. The first step has no times.
  void observe(int bits, const std::optional<Breakdown::Seconds>& seconds);

  const std::optional<Choice>& choice() const { return choice_; }
  void resume(const Choice& choice);
  // Empty unless the choice is new.
  std::string take_notice() { return std::exchange(notice_, {}); }

 private:
  void begin_trials();
  bool is_worth_trying(int bits) const;
  bool gains_clearly(int from, int to) const;
  void choose();
  std::optional<double> link_at(int bits) const;
  std::optional<double> step_at(int bits) const;

  const bool one_host_;
  std::optional<Choice> choice_;
  std::string notice_;
  std::deque<int> plan_;  // the bits of the coming steps
  bool is_trying_ = false;
  std::int64_t steps_ = 0;
  std::int64_t observed_ = 0;
  std::int64_t last_trial_ = 0;                            // the step
  std::map<int, std::deque<Breakdown::Seconds>> samples_;  // the latest, by bits
};

}  // namespace cgx::strategy
