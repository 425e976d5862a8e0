#include "strategy/data/draws.h"

#include <algorithm>
#include <stdexcept>

namespace cgx::strategy {
namespace {

constexpr std::size_t kMostDrawnAhead = 256;

}  // namespace

bool Draws::is_for_training(std::int64_t loader, bool has_gradients, bool is_in_training_mode,
                            bool shuffles) const {
  const std::scoped_lock lock(mutex_);
  // A program may call train() within its loop. Until then, a loader that shuffles is for training.
  return has_gradients &&
         (is_in_training_mode || trained_loaders_.contains(loader) || (shuffles && !has_trained_));
}

void Draws::begin_iteration(std::int64_t iteration, std::int64_t loader, bool trains) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(iterations_, [&](const auto& each) {
    const auto is_its = [&](const Drawn& drawn) { return drawn.batch.iteration == each.first; };
    return each.second.has_ended && each.first != current_ && std::ranges::none_of(untrained_, is_its);
  });
  iterations_.emplace(iteration, Iteration{loader, trains});
}

void Draws::add(Batch batch, std::vector<Tensor> tensors) {
  const std::scoped_lock lock(mutex_);
  if (untrained_.size() > kMostDrawnAhead) untrained_.pop_front();
  untrained_.push_back({batch, std::move(tensors)});
}

bool Draws::end_iteration(std::int64_t iteration, bool is_exhausted) {
  const std::scoped_lock lock(mutex_);
  Iteration& ended = iterations_.at(iteration);
  ended.has_ended = true;
  // A loop that draws ahead has yet to train on the last batches.
  if (!is_exhausted || !ended.trains)
    std::erase_if(untrained_, [&](const Drawn& each) { return each.batch.iteration == iteration; });
  return ended.has_trained;
}

std::vector<std::int64_t> Draws::iterations() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::int64_t> numbers;
  numbers.reserve(iterations_.size());
  for (const auto& [number, iteration] : iterations_) numbers.push_back(number);
  return numbers;
}

std::optional<Draws::Beginning> Draws::begin_batch(const std::set<const void*>& arguments,
                                                   bool only_if_seen) {
  const std::scoped_lock lock(mutex_);
  const auto found = find(arguments, only_if_seen);
  if (found == untrained_.end()) {
    if (only_if_seen || (current_ && !iterations_.at(*current_).has_ended)) return std::nullopt;
    current_.reset();
    return Beginning();
  }
  Beginning beginning{found->batch, {}};
  for (auto each = untrained_.begin(); each <= found; ++each) {
    if (iterations_.at(each->batch.iteration).trains) beginning.iterations.push_back(each->batch.iteration);
  }
  current_ = found->batch.iteration;
  untrained_.erase(untrained_.begin(), found + 1);
  return beginning;
}

std::optional<std::int64_t> Draws::before_backward() {
  const std::scoped_lock lock(mutex_);
  has_trained_ = true;
  if (!current_) return std::nullopt;
  Iteration& iteration = iterations_.at(*current_);
  iteration.has_trained = true;
  trained_loaders_.insert(iteration.loader);
  if (has_global_batch_ && !iteration.trains) {
    throw std::runtime_error(
        "global_batch_size does not hold for this batch. Its loader was taken for one of evaluation, as "
        "gradients were off or all models in eval mode when it was started. Call model.train() before the "
        "loop");
  }
  return current_;
}

bool Draws::has_iteration_ended() const {
  const std::scoped_lock lock(mutex_);
  return current_ && iterations_.at(*current_).has_ended;
}

std::deque<Draws::Drawn>::iterator Draws::find(const std::set<const void*>& arguments, bool only_if_seen) {
  const auto is_given = [&](const Tensor& each) { return arguments.contains(each()); };
  const auto is_held = [](const Tensor& each) { return each() != nullptr; };
  auto found = std::ranges::find_if(
      untrained_, [&](const Drawn& each) { return std::ranges::any_of(each.tensors, is_given); });
  if (found != untrained_.end() || only_if_seen) return found;
  for (auto each = untrained_.begin(); each != untrained_.end(); ++each) {
    if (!iterations_.at(each->batch.iteration).trains) continue;
    if (std::ranges::any_of(each->tensors, is_held)) return each;
    found = each;
  }
  return found;
}

}  // namespace cgx::strategy
