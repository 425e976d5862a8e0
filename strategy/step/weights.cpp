#include "strategy/step/weights.h"

#include <torch/library.h>

#include <cmath>

namespace cgx::strategy {
namespace {

// Flags in a ballot's value, above any wish.
constexpr std::int64_t kIsWeighted = std::int64_t{1} << 40;
constexpr std::int64_t kLacksBatch = std::int64_t{1} << 41;

}  // namespace

double Weights::weigh(std::optional<double> weight, bool votes, double pace) {
  const double own = weight.value_or(1);
  const std::int64_t flags = own == 0 ? kLacksBatch : weight ? kIsWeighted : 0;
  unsent_ = {.value = static_cast<double>(static_cast<std::int64_t>(unsent_.value) | flags),
             .weight = unsent_.weight + own,
             .batches = unsent_.batches + 1,
             .seconds = pace};
  const bool needs_unit = !unit_ && !has_scaled_;
  if (votes) {
    has_cast_ = true;
    vote_->cast("before a backward pass", std::exchange(unsent_, {}),
                [this](const Board::Entries& ballots) { add(ballots); });
    // A rank without a batch has not logged what the others have, and waiting evens that out. See Board.
    if (needs_unit || own == 0) vote_->collect();
    if (needs_unit) choose_unit();
  }
  has_scaled_ = unit_.has_value() || !votes;
  return own / unit_.value_or(1);
}

std::tuple<double, std::int64_t, bool> Weights::settle(std::optional<std::int64_t> divisor) {
  vote_->collect();
  has_cast_ = false;
  const bool is_plain = tally_.is_whole && !tally_.is_weighted;
  // Lightning gives an epoch's last, short accumulation less than a whole step. A plain run keeps that.
  const double batches =
      divisor && !is_plain ? static_cast<double>(*divisor * std::ssize(paces_)) : tally_.batches;
  const double factor = tally_.weight > 0 ? unit_.value_or(1) * batches / tally_.weight : 0;
  return {factor, tally_.first_rank.value_or(0), tally_.is_whole};
}

void Weights::end_step() {
  if (has_cast_) vote_->collect();
  has_cast_ = false;
  choose_unit();
  has_scaled_ = false;
  tally_ = {};
}

void Weights::add(const Board::Entries& ballots) {
  paces_.clear();
  for (const std::optional<Board::Entry>& each : ballots) {
    const Board::Entry ballot = each.value_or(Board::Entry());
    const auto flags = static_cast<std::int64_t>(ballot.value);
    const std::int64_t rank = std::ssize(paces_);
    if (ballot.weight > 0) tally_.first_rank = std::min(rank, tally_.first_rank.value_or(rank));
    tally_.weight += ballot.weight;
    tally_.batches += ballot.batches;
    tally_.is_weighted |= (flags & kIsWeighted) != 0;
    tally_.is_whole &= (flags & kLacksBatch) == 0;
    paces_.push_back(ballot.seconds);
  }
}

void Weights::choose_unit() {
  if (tally_.weight == 0) return;
  unit_ = tally_.is_weighted ? std::exp2(std::round(std::log2(tally_.weight / tally_.batches))) : 1;
}

void Weights::bind(torch::Library& library) {
  library.class_<Weights>("_Weights")
      .def(torch::init<c10::intrusive_ptr<Vote>>())
      .def("weigh", &Weights::weigh)
      .def("settle", &Weights::settle)
      .def("end_step", &Weights::end_step)
      .def("paces", &Weights::paces);
}

}  // namespace cgx::strategy
