#include "strategy/step/weights.h"

#include <cmath>
#include <utility>

namespace cgx::strategy {
namespace {

void add_to(Load& sum, const Load& part) {
  sum.weight += part.weight;
  sum.passes += part.passes;
  sum.skipped += part.skipped;
  sum.without_graph += part.without_graph;
  sum.is_weighted |= part.is_weighted;
  sum.is_on_device |= part.is_on_device;
}

std::optional<double> unit_for(const Load& load) {
  if (load.weight == 0 || load.is_on_device) return std::nullopt;
  if (!load.is_weighted) return 1;
  return std::exp2(std::round(std::log2(load.weight / static_cast<double>(load.passes))));
}

}  // namespace

void check_weight(double weight) {
  if (weight >= 0 && std::isfinite(weight)) return;
  throw std::invalid_argument(
      concat("set_batch_weight takes a finite number that is 0 or more, got ", weight));
}

void Weights::add(const Batch& batch) {
  const bool is_skipped = batch.weight == 0;
  add_to(unsent_, {.weight = batch.is_on_device ? 0 : batch.weight.value_or(1),
                   .passes = 1,
                   .skipped = is_skipped ? 1 : 0,
                   .without_graph = batch.lacks_graph ? 1 : 0,
                   .is_weighted = batch.is_on_device || (batch.weight && !is_skipped),
                   .is_on_device = batch.is_on_device});
  is_in_use_ |= batch.weight || batch.is_on_device;
  if (!unit_) unit_ = unit_for(unsent_);
}

Load Weights::take_load() {
  return std::exchange(unsent_, {});
}

void Weights::count(const std::vector<Record>& records) {
  ranks_ = std::ssize(records);
  for (int rank = 0; rank < ranks_; ++rank) {
    const Load& load = records[rank].load;
    if (load.passes > load.skipped) total_.first_rank = std::min(rank, total_.first_rank.value_or(rank));
    add_to(total_.load, load);
  }
  is_in_use_ |= total_.load.is_weighted || total_.load.skipped > 0;
}

double Weights::agree_on_unit() {
  const std::optional<double> agreed = unit_for(total_.load);
  if (!agreed) return 1;
  const double own = std::exchange(unit_, agreed).value_or(*agreed);
  is_agreed_ = true;
  is_unit_weighted_ = total_.load.is_weighted;
  return own / *agreed;
}

void Weights::reset_unit() {
  unit_ = 1;
  is_agreed_ = true;
}

double Weights::numerator(std::optional<std::int64_t> divisor) const {
  // Lightning gives an epoch's last, short accumulation less than a whole step. A plain run keeps that.
  const bool is_plain = total_.load.skipped == 0 && !total_.load.is_weighted;
  return unit() * static_cast<double>(divisor && !is_plain ? *divisor * ranks_ : total_.load.passes);
}

void Weights::end_step() {
  agree_on_unit();
  unsent_ = {};
  total_ = {};
}

}  // namespace cgx::strategy
