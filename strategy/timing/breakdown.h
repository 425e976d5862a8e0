#pragma once

#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "ops/control/membership.h"
#include "strategy/options.h"

namespace cgx::strategy {

// What one rank tells the others of a step, in seconds. It ends when its gradients have arrived, which is
// the same moment on all ranks of a shard, so no clocks need to agree.
struct StepTimes {
  double steps = 0;  // more than 1 while hosts train apart; 0 for a step that does not count
  int bits = 0;
  double total = 0;
  double data = 0;
  double gradient_wait = 0;
  double other_waits = 0;  // for buffers, metrics, records and the program's own collectives
  int shard = 0;           // the same for ranks that average their gradients together

  auto fields() { return std::tie(steps, bits, total, data, gradient_wait, other_waits, shard); }
};

// Where each rank's time has gone. A rank cannot tell a slow link from a slow peer, but all together can:
// the rank that comes last to a wait waits only for the link, and the rest of another's wait is for that
// rank.
class Breakdown {
 public:
  struct Seconds {
    double data = 0;
    double compute = 0;
    double link = 0;
    double wait = 0;

    double busy() const { return data + compute; }
    double total() const { return busy() + link + wait; }
  };

  explicit Breakdown(control::Membership membership);

  // Takes every rank's times of one step. Returns their mean, if it counts.
  std::optional<Seconds> add(std::span<const StepTimes> ranks);

  // The same for the steps since `earlier`, which is a copy of this.
  Breakdown since(const Breakdown& earlier) const;

  const control::Membership& membership() const { return membership_; }
  double steps() const { return steps_; }
  // These are means for a step.
  Seconds of(int rank) const;
  Seconds mean() const;
  int slowest() const;
  Seconds typical() const;  // of the rank with the median work

  // Names the ranks that have stayed slow, each once. Empty if there are none.
  std::string take_warning(const GivenOptions& given);

 private:
  std::vector<int> by_work() const;

  control::Membership membership_;
  double steps_ = 0;
  std::vector<Seconds> totals_;
  std::vector<double> slow_steps_;  // of late; negative once the rank has been named
};

// As in "12.5 ms".
std::string describe_seconds(double seconds);

// What to do about a rank that holds the others up.
std::string cure_for(const Breakdown& breakdown, int rank, const GivenOptions& given);

}  // namespace cgx::strategy
