#pragma once

// A codec gives all of a block's values the same noise, but Adam divides each by the root of its own second
// moment. So gradients are divided by about that root before they are packed and multiplied by it afterwards,
// which makes the noise in the updates even. Only a block's ratios of moments count, and so the scale of the
// loss does not. It costs no traffic, provided that every rank holds the same moments.

#include <optional>
#include <span>
#include <vector>

#include "strategy/instant.h"
#include "strategy/layer.h"

namespace cgx::strategy {

// For the gradients whose layer has a second moment.
Finish precondition(std::span<const Gradient> gradients);

// Keeps Layer::second_moment up to date, for as long as checksums show that the ranks agree.
class SecondMoments {
 public:
  explicit SecondMoments(std::span<Layer> layers);

  bool are_wanted() const { return !layers_.empty(); }
  std::vector<at::Tensor> parameters() const;

  // For each of `parameters()`: its moment, an empty tensor if it has yet to get one, or nothing if it never
  // will.
  void assign(const std::vector<std::optional<at::Tensor>>& moments);

  // Every rank calls this before each round's first bucket. If they disagree, all stop preconditioning and
  // warn.
  void verify(std::int64_t round, const SideReduce& side_reduce);

 private:
  at::Tensor checksums() const;
  void read_verdict();

  std::vector<Layer*> layers_;
  std::vector<bool> expected_;
  std::optional<HostCopy> extremes_;  // over the ranks, of the checksums
};

}  // namespace cgx::strategy
