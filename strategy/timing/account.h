#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "ops/group/wait_observer.h"
#include "strategy/gradients/statistics.h"
#include "strategy/step/group_team.h"
#include "strategy/timing/breakdown.h"
#include "strategy/timing/instant.h"

namespace cgx::strategy {

// Times what a rank does, and shares that with the others every few steps. Each change of activity is a mark
// in the device's work. A GPU's marks are read once they have passed, so nothing waits for them.
//
// `turn_to` and `end_step` are safe on any thread, and the rest are for the one that trains.
class Account final : public group::WaitObserver {
 public:
  enum class Activity : std::uint8_t { kCompute, kData, kGradientWait, kOtherWait, kEvaluation };
  using Listener = std::function<void(int bits, const std::optional<Breakdown::Seconds>&)>;

  // `shard` is as in StepTimes.
  Account(Subteam ranks, int shard, at::Device device, Listener listener);

  // Returns the activity before.
  Activity turn_to(Activity activity);
  void end_step(std::int64_t steps, int bits);
  // Counts samples of this step. Returns the seconds that this rank worked for each in the latest step that
  // has been timed since the last call, or 0.
  double take_pace(std::int64_t samples);
  void begin_wait() override;
  void end_wait() noexcept override;

  // These are collectives. `share` takes in what the last call sent, and sends if enough steps have ended.
  void share();
  void share_all();

  const Breakdown& breakdown() const { return breakdown_; }
  std::string take_warning(const GivenOptions& given) { return breakdown_.take_warning(given); }
  // For loggers: the means since the last call.
  Statistics::Metrics take_metrics();

 private:
  struct Mark {
    Instant instant;
    Activity next;
    std::int64_t ends_steps = 0;
    int bits = 0;
    std::int64_t samples = 0;
  };

  void add(Mark mark);
  void read_marks();
  void send(std::int64_t count);
  void receive();

  const Subteam ranks_;
  const int shard_;
  const at::Device device_;
  const std::optional<c10::Stream> stream_;
  const Listener listener_;

  std::mutex mutex_;
  Activity activity_ = Activity::kCompute;
  std::deque<Mark> marks_;
  StepTimes open_;
  std::deque<StepTimes> unsent_;  // until all ranks have had them
  std::int64_t unread_ = 0;       // how many of the last have no times yet
  bool has_ended_a_step_ = false;
  std::int64_t samples_ = 0;  // of the step that is under way
  double pace_ = 0;

  std::vector<std::optional<Activity>> interrupted_;
  Team::ExchangePtr sharing_;
  Breakdown breakdown_;
  Breakdown logged_;
};

}  // namespace cgx::strategy
