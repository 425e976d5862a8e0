#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "strategy/gradients/error_estimate.h"
#include "strategy/gradients/optimizers.h"
#include "strategy/timing/instant.h"

namespace cgx::strategy {

// What a run's reductions have cost and lost. Safe on any thread. Holds no parameter, so it may outlive a
// model.
class Statistics {
 public:
  struct Totals {
    std::int64_t steps = 0;
    std::int64_t raw_bytes = 0;
    std::int64_t sent_bytes = 0;
    std::optional<double> error;  // of all compressed gradients together
  };

  struct Entry {
    std::string name;
    std::int64_t bits = 0;
    std::int64_t numel = 0;
    Optimizer optimizer{};
    ErrorEstimate last{};  // with no weight, until there is one
    bool was_warned_of = false;

    ErrorEstimate in_update() const;
    std::optional<double> error() const;
  };

  using Metrics = std::vector<std::tuple<std::string, double>>;

  // Returns the entry's number, which is the old one if the name is known.
  std::size_t add_entry(std::string name, std::int64_t numel, std::int64_t bits);
  // Forgets an error that was measured with other bits.
  void set_bits(std::size_t entry, std::int64_t bits);
  void set_optimizer(std::size_t entry, Optimizer optimizer);

  // Several models count their steps side by side, and the largest count stands.
  void reach_step(std::int64_t steps);
  void add_bytes(std::int64_t raw, std::int64_t sent);
  // `readings` has a row of floats for each entry, laid out as a ProbeReading.
  void add_readings(std::vector<std::size_t> entries, HostCopy readings);

  // Never waits for a device: what is still on its way counts next time.
  Totals totals();
  // For loggers: covers what was reduced since the last metrics. Empty if nothing was, or if `step` has had
  // its.
  Metrics take_metrics(std::int64_t step);
  // Names the parameters whose error is high enough to hurt, each once in a run. Empty if there are none.
  std::string take_warning();
  // Waits for the measurements in flight.
  std::vector<Entry> entries();

 private:
  void collect_errors(bool wait);

  std::mutex mutex_;
  Totals totals_;
  Totals logged_;  // as of the last metrics
  std::optional<std::int64_t> logged_step_;
  std::vector<Entry> entries_;
  std::deque<std::pair<std::vector<std::size_t>, HostCopy>> errors_;
};

}  // namespace cgx::strategy
