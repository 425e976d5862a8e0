#include "strategy/quorum/voter.h"

namespace cgx::strategy {

View Voter::view() const {
  const std::scoped_lock lock(mutex_);
  return own_;
}

void Voter::change(const std::function<void(View&)>& change) {
  const std::scoped_lock lock(mutex_);
  change(own_);
}

bool Voter::fits(const Generation& generation) const {
  return !generation.exists() || std::ssize(generation.seats) == ranks_;
}

std::optional<View> Voter::answer(const Request& request) {
  if (!fits(request.proposal) || !learn(request.sender)) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const bool is_current = request.sender.generation.number == own_.generation.number;
  if (request.kind == Request::Kind::kTell || !is_current || request.ballot < own_.promised) return own_;
  own_.promised = request.ballot;
  if (request.kind == Request::Kind::kAccept) {
    own_.accepted = request.ballot;
    own_.proposal = request.proposal;
  }
  return own_;
}

bool Voter::learn(const View& other) {
  const bool is_ours = other.job == view().job && other.rank >= 0 && other.rank < ranks_;
  if (!is_ours || !fits(other.generation) || !fits(other.proposal)) return false;
  // Otherwise processes that wait for a fit which has ended would keep those of a new start waiting for it.
  if (other.is_training() || view().generation.exists()) adopt(other.generation);
  const std::scoped_lock lock(mutex_);
  own_.is_over |= other.is_over;
  if (!own_.generation.holds(other.rank, other.seat.process)) outsiders_[other.rank] = other;
  return true;
}

void Voter::adopt(const Generation& generation) {
  const std::scoped_lock lock(mutex_);
  if (generation.number <= own_.generation.number) return;
  own_.generation = generation;
  own_.promised = own_.accepted = own_.store_port = 0;
  own_.proposal = {};
  own_.is_ready &= !own_.is_member();
  outsiders_.clear();
}

std::map<int, View> Voter::outsiders() const {
  const std::scoped_lock lock(mutex_);
  return outsiders_;
}

}  // namespace cgx::strategy
