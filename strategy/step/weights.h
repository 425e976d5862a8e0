#pragma once

#include <optional>
#include <vector>

#include "strategy/step/record.h"

namespace cgx::strategy {

// Throws std::invalid_argument.
void check_weight(double weight);

// Makes a step's gradient sum(w * g) / sum(w), over the batches of all ranks, where DDP alone takes a plain
// mean. A rank scales its loss by its own weight before the backward pass, and the averaged gradients by the
// total after it. The weights travel meanwhile, so nothing waits for them.
//
// Weights are counted in a unit, lest a number of tokens overflow half precision. It is a power of two, so it
// changes no rounding, and the ranks take it from the step before. In the first step each rank begins with a
// unit of its own, and they agree on one before they average.
class Weights {
 public:
  struct Batch {
    std::optional<double> weight;  // without one, the batch counts 1
    bool is_on_device = false;     // so that only the device knows it
    bool lacks_graph = false;
  };

  // What the ranks' loads of a step add up to.
  struct Total {
    Load load;
    std::optional<int> first_rank;  // that has had a batch
  };

  // Counts a backward pass of this rank.
  void add(const Batch& batch);
  Load take_load();
  void count(const std::vector<Record>& records);

  bool has_agreed_on_unit() const { return is_agreed_; }
  // Returns the factor for the gradients that this rank has accumulated in its own unit.
  double agree_on_unit();
  // For hosts that average together again, after each has followed a unit of its own.
  void reset_unit();
  double unit() const { return unit_.value_or(1); }

  // Whether any batch so far has had a weight of its own or been skipped.
  bool is_in_use() const { return is_in_use_; }
  bool is_unit_weighted() const { return is_unit_weighted_; }

  // The averaged gradients are to be scaled by this over the total weight. `divisor` is what each loss was
  // divided by, if that is known; otherwise the weights only shift shares between the batches.
  double numerator(std::optional<std::int64_t> divisor) const;
  const Total& total() const { return total_; }

  // Until then further passes add to the same mean.
  void end_step();

 private:
  std::optional<double> unit_;
  bool is_agreed_ = false;
  bool is_unit_weighted_ = false;
  bool is_in_use_ = false;
  std::int64_t ranks_ = 1;
  Load unsent_;
  Total total_;
};

}  // namespace cgx::strategy
