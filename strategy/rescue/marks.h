#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "strategy/data/progress.h"

namespace cgx::strategy {

// Decides what a mark must copy, so that a fit can be rolled back to it. To copy all weights at each mark
// would be too slow. So a mark within an epoch copies the buffers, and those parameters that have been seen
// to change after a mark of its kind, as a teacher's do. It watches the others, and is void if one changes.
class Marks {
 public:
  enum class Moment : std::uint8_t {
    kBeforeStep,
    kBeforeHooksOfBatch,
    kBeforeValidation,
    kAfterBatches,
    kAfterEpoch,
  };

  struct Plan {
    std::int64_t number = 0;
    Debt debt = Debt::kNothing;
    bool copies_all = false;        // parameters, and each one's mode
    bool copies_callbacks = false;  // their modules, such as an average of the weights
    bool is_on_cpu = false;
    bool is_deep = false;       // it has the optimizers' states too, and so outlasts their steps
    bool reads_values = false;  // of what it watches, as a change through `.data` shows in no version

    auto fields() {
      return std::tie(number, debt, copies_all, copies_callbacks, is_on_cpu, is_deep, reads_values);
    }
  };

  // Marks are numbered on from those of an earlier generation.
  explicit Marks(std::int64_t last_number) : last_number_(last_number) {}

  // Whether the watched parameters that have changed by now should go to `learn`.
  bool learns_at(Moment moment) const;
  void learn(const std::vector<std::int64_t>& parameters);
  // Those that have been learnt for marks with this debt.
  std::vector<std::int64_t> restless(Debt debt) const;

  // With `moves_amid_step`, collectives come between the optimizers' moves of one batch, and so may a fault.
  Plan plan(Moment moment, bool moves_amid_step);
  // Once the copy is whole. Until then the mark before counts.
  void settle();

  // An optimizer is about to move. Returns whether to `learn` first.
  bool commit();
  bool has_moved() const { return has_moved_; }
  bool can_roll_back() const { return latest_ && (latest_->is_deep || !has_moved_); }

 private:
  const std::int64_t last_number_;
  Plan planned_;
  std::optional<Plan> latest_;
  bool has_moved_ = false;  // since then
  std::map<Debt, std::set<std::int64_t>> restless_;
};

}  // namespace cgx::strategy
