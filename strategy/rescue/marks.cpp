#include "strategy/rescue/marks.h"

#include <bit>
#include <utility>

namespace cgx::strategy {
namespace {

constexpr std::uint64_t kFirstMarks = 8;

Debt debt_at(Marks::Moment moment) {
  if (moment == Marks::Moment::kBeforeHooksOfBatch) return Debt::kHooksOfBatch;
  return moment == Marks::Moment::kBeforeValidation ? Debt::kValidation : Debt::kNothing;
}

}  // namespace

bool Marks::learns_at(Moment moment) const {
  // What changes on the way to these two changes only then, and they copy it anyway.
  return latest_ && !has_moved_ && moment != Moment::kBeforeValidation && moment != Moment::kAfterBatches;
}

void Marks::learn(const std::vector<std::int64_t>& parameters) {
  if (latest_) restless_[latest_->debt].insert(parameters.begin(), parameters.end());
}

std::vector<std::int64_t> Marks::restless(Debt debt) const {
  const auto found = restless_.find(debt);
  if (found == restless_.end()) return {};
  return {found->second.begin(), found->second.end()};
}

Marks::Plan Marks::plan(Moment moment, bool moves_amid_step) {
  const std::int64_t number = (latest_ ? latest_->number : last_number_) + 1;
  const auto count = static_cast<std::uint64_t>(number - last_number_);
  // Callbacks may swap all weights while they validate, as for an average.
  const bool is_between_steps = moment == Moment::kBeforeStep || moment == Moment::kBeforeHooksOfBatch;
  const bool is_deep = moment == Moment::kBeforeStep && moves_amid_step;
  // A step has two marks, so values are read at two in a row.
  const bool is_sampled =
      count <= kFirstMarks || std::has_single_bit(count) || std::has_single_bit(count - 1);
  return planned_ = {.number = number,
                     .debt = debt_at(moment),
                     .copies_all = is_deep || !is_between_steps,
                     .copies_callbacks = moment == Moment::kBeforeHooksOfBatch,
                     .is_on_cpu = !is_between_steps,
                     .is_deep = is_deep,
                     .reads_values = is_sampled};
}

void Marks::settle() {
  latest_ = planned_;
  has_moved_ = false;
}

bool Marks::commit() {
  return !std::exchange(has_moved_, true) && latest_;
}

}  // namespace cgx::strategy
