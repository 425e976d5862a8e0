#include "strategy/data/cursor.h"

#include <algorithm>
#include <cmath>

namespace cgx::strategy {

void Cursor::start() {
  at_ = {};
  is_in_hand_ = false;
  left_out_ = 0;
}

double Cursor::measure(double length, double limit, bool is_fraction) {
  length_ = length;
  const double whole = length + static_cast<double>(left_out_);
  if (!is_fraction) return limit_ = std::min(whole, limit);
  return limit_ = std::isinf(whole) ? whole : std::floor(whole * limit);
}

void Cursor::count(bool has_batch, std::optional<std::int64_t> digest) {
  is_in_hand_ = has_batch;
  at_.has_ended = !has_batch;
  if (has_batch && at_.drawn++ == 0) at_.first_batch = digest;
}

bool Cursor::take() {
  return std::exchange(is_in_hand_, false) && std::isinf(limit_);
}

Cursor::Position Cursor::position() const {
  return {at_.drawn - (is_in_hand_ ? 1 : 0), at_.has_ended, at_.first_batch, at_.missed};
}

bool Cursor::has_begun_as(const Target& target) const {
  return target.first_batch && target.first_batch == at_.first_batch;
}

std::int64_t Cursor::loads_of(std::int64_t batch) const {
  if (batch == 0) return loads_of_first_;
  return batch >= first_wanted_ ? 1 : 0;
}

Generator<Cursor::Move> Cursor::walk(Target target) {
  const std::int64_t of_fit = target.batches;
  if (loader_.lasts) {
    target.dealt = target.dealt.value_or(target.is_absent ? 0 : of_fit) - target.missed;
    target.batches = target.is_absent ? std::min(*target.dealt, of_fit) : of_fit - target.missed;
  }
  // A stream may choose its shard by the number of ranks, as those of the other ranks have done earlier.
  const bool is_returning = loader_.lasts && target.is_absent && of_fit > 0;
  const bool is_shard_known = target.drawn && target.has_states && target.is_numbered_alike;
  if (is_returning && !is_shard_known && target.drawn) {
    co_yield Move::kStart;
    co_yield Move::kDraw;
  }
  if (is_returning && !is_shard_known && !has_begun_as(target)) {
    co_yield Move::kDrop;  // for the last batch's hooks
    at_.has_ended = true;
    at_.missed = of_fit - target.batches;
    way_ = Way::kLost;
    co_return;
  }

  way_ = Way::kIndices;
  if (!target.is_over || target.needs_last || loader_.keeps_place) {
    Generator<Move> moves = skip(target);
    while (const std::optional<Move> move = moves.next()) co_yield *move;
  }
  if (target.is_over && !loader_.keeps_place) {
    if (is_in_hand_) co_yield Move::kDrop;
    at_.drawn = target.drawn.value_or(target.batches);
    at_.has_ended = true;
    if (target.has_states) co_yield Move::kLoadStates;
  } else if (target.batches > 0 && std::isinf(limit_) && !is_in_hand_) {  // as after `take`
    co_yield Move::kRestoreGenerators;
    co_yield Move::kDraw;
  }
  at_.missed = of_fit - target.batches;
}

Generator<Cursor::Move> Cursor::skip(Target target) {
  const std::int64_t count = target.batches;
  // A lost rank may have told of its states some batches ago.
  const bool is_saved = target.has_states || target.has_data_module;
  const std::int64_t unsaved = is_saved ? std::max<std::int64_t>(0, count - target.dealt.value_or(count)) : 0;
  if (target.has_states) {
    co_yield Move::kLoadStates;
    is_in_hand_ = false;  // they take effect at a start
  }
  if (target.has_states && loader_.keeps_place) {
    co_yield Move::kStart;
    at_ = {target.drawn.value_or(count), target.has_ended, target.first_batch};
    co_yield Move::kRestoreGenerators;
    for (std::int64_t i = 0; i < unsaved; ++i) co_yield Move::kDrop;
    way_ = Way::kState;
    co_return;
  }
  if (target.has_ended && target.drawn == 0) {
    at_.has_ended = true;
    co_return;
  }

  const bool has_its_length = length_ == target.length.value_or(length_);
  const bool is_same = loader_.is_predictable && has_its_length;
  const bool has_workers = loader_.workers > 0;
  if (count > 0 && loader_.has_indices && (!has_workers || (is_same && !target.have_workers_drawn))) {
    // Without workers, nothing is asked about the second batch before the first is there.
    first_wanted_ = std::max<std::int64_t>(1, count - (target.needs_last ? 1 : 0));
    const bool needs_digest = !is_same || (has_workers && target.first_batch);
    // Workers take batches in turns, and the first wanted one must fall to the worker that had it before. One
    // more round has a worker load the first batch twice, which shows a dataset with a generator of its own.
    if (has_workers)
      loads_of_first_ = 1 + (first_wanted_ - 1) % loader_.workers + (needs_digest ? loader_.workers : 0);
    co_yield Move::kStartByIndices;
    std::int64_t loads = loads_of_first_;
    for (; loads > 0; --loads) {
      at_.drawn = 0;
      co_yield Move::kDraw;
      if (needs_digest && !has_begun_as(target)) break;
      co_yield Move::kDrop;
    }
    if (loads == 0) {
      at_.drawn = first_wanted_;
      if (count > first_wanted_) co_yield Move::kDrop;
      co_return;
    }
    first_wanted_ = 0;
    is_in_hand_ &= !has_workers;
  }
  if (count == 0 || !is_in_hand_) co_yield Move::kStart;
  if (count > 0) co_yield Move::kDraw;

  way_ = count == 0 || is_same || has_begun_as(target) ? Way::kReading : Way::kMovedOn;
  if (way_ == Way::kMovedOn) {
    at_.drawn += count - unsaved;
    at_.first_batch = target.first_batch;
    left_out_ = has_its_length ? 0 : count - unsaved;
  }
  for (std::int64_t i = 0; i < (way_ == Way::kMovedOn ? unsaved : count); ++i) co_yield Move::kDrop;
}

}  // namespace cgx::strategy
