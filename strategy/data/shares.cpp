#include "strategy/data/shares.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

namespace cgx::strategy {
namespace {

constexpr double kLargestShare = 1.5;       // of an equal one, which bounds a rank's memory
constexpr std::int64_t kSmallestShare = 2;  // batch norm cannot train on one sample
constexpr std::size_t kPacesKept = 5;
constexpr double kLeastGain = 1.05;  // a new shape may cost a compilation, so noise must not change it

// Gives each sample to the rank that would be done with it first.
std::vector<std::int64_t> deal(std::int64_t samples, const std::vector<double>& paces) {
  const std::int64_t ranks = std::ssize(paces);
  const auto most = static_cast<std::int64_t>(
      std::ceil(kLargestShare * static_cast<double>(samples) / static_cast<double>(ranks)));
  const std::int64_t least = std::min(kSmallestShare, samples / ranks);
  std::vector<std::int64_t> shares(ranks, least);
  using Finish = std::pair<double, std::int64_t>;
  std::priority_queue<Finish, std::vector<Finish>, std::greater<>> next;
  const auto offer = [&](std::int64_t rank) {
    if (shares[rank] < most) next.emplace(static_cast<double>(shares[rank] + 1) * paces[rank], rank);
  };
  for (std::int64_t rank = 0; rank < ranks; ++rank) offer(rank);
  for (std::int64_t left = samples - least * ranks; left > 0; --left) {
    const std::int64_t rank = next.top().second;
    next.pop();
    ++shares[rank];
    offer(rank);
  }
  return shares;
}

double time_for(const std::vector<std::int64_t>& shares, const std::vector<double>& paces) {
  double longest = 0;
  for (std::size_t rank = 0; rank < shares.size(); ++rank)
    longest = std::max(longest, static_cast<double>(shares[rank]) * paces[rank]);
  return longest;
}

}  // namespace

Shares::Shares(std::int64_t rank, std::int64_t ranks, std::int64_t samples, std::int64_t batch_size,
               bool drop_last, std::optional<std::int64_t> seed)
    : rank_(rank),
      samples_(samples),
      batch_size_(batch_size),
      drop_last_(drop_last),
      seed_(seed),
      splits_{{0, deal(batch_size, std::vector<double>(ranks, 1))}},
      paces_(ranks) {}

std::int64_t Shares::batches() const {
  return (samples_ + (drop_last_ ? 0 : batch_size_ - 1)) / batch_size_;
}

void Shares::begin_epoch(std::int64_t epoch) {
  // DistributedSampler's order, so that a global batch is what the ranks of stock DDP see in one step.
  const auto options = at::device(at::kCPU).dtype(at::kLong);
  order_ = seed_ ? at::randperm(samples_, at::detail::createCPUGenerator(*seed_ + epoch), options)
                 : at::arange(samples_, options);
  splits_ = {{0, splits_.rbegin()->second}};
  drawn_ = 0;
}

std::int64_t Shares::size_of(std::int64_t batch) const {
  return std::clamp<std::int64_t>(samples_ - batch * batch_size_, 0, batch_size_);
}

Shares::Split Shares::split_of(std::int64_t batch) const {
  if (size_of(batch) < batch_size_) return deal(size_of(batch), std::vector<double>(paces_.size(), 1));
  return std::prev(splits_.upper_bound(batch))->second;
}

std::int64_t Shares::share(std::int64_t batch) const {
  return split_of(batch)[rank_];
}

std::vector<std::int64_t> Shares::draw(std::int64_t batch) {
  drawn_ = batch + 1;
  const Split split = split_of(batch);
  const std::int64_t* first = order_.const_data_ptr<std::int64_t>() + batch * batch_size_;
  if (split[rank_] == 0) return {first, first + std::min(kSmallestShare, size_of(batch))};
  first += std::reduce(split.begin(), split.begin() + rank_);
  return {first, first + split[rank_]};
}

void Shares::balance(std::int64_t from_batch, const std::vector<double>& paces) {
  TORCH_CHECK(from_batch >= drawn_, "cgx: balance=True cannot be used with this loader: it has drawn batch ",
              drawn_ - 1, ", which is further ahead than its num_workers and prefetch_factor say");
  std::vector<double> medians;
  for (std::size_t rank = 0; rank < paces.size(); ++rank) {
    std::deque<double>& latest = paces_[rank];
    if (paces[rank] > 0) latest.push_back(paces[rank]);
    if (latest.size() > kPacesKept) latest.pop_front();
    if (latest.size() <= kPacesKept / 2) continue;
    std::vector<double> sorted(latest.begin(), latest.end());
    std::ranges::sort(sorted);
    medians.push_back(sorted[sorted.size() / 2]);
  }
  if (medians.size() < paces.size()) return;
  const Split better = deal(batch_size_, medians);
  if (time_for(splits_.rbegin()->second, medians) > kLeastGain * time_for(better, medians))
    splits_[from_batch] = better;
}

}  // namespace cgx::strategy
