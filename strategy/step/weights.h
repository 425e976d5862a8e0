#pragma once

#include "strategy/step/vote.h"

namespace cgx::strategy {

// Makes a step's gradient sum(w * g) / sum(w), over the batches of all ranks, where DDP alone takes a plain
// mean. A rank scales its loss by its own weight before the backward pass, and the averaged gradients by the
// total after it. The weights travel in a ballot meanwhile, so nothing waits for them.
class Weights final : public torch::CustomClassHolder {
 public:
  explicit Weights(c10::intrusive_ptr<Vote> vote) : vote_(std::move(vote)) {}

  // Before each backward pass; returns the factor for its loss. Without a `weight` the batch counts 1.
  // `votes` makes this a collective, which it must be if the pass averages gradients. `pace` is in seconds a
  // sample, or 0.
  double weigh(std::optional<double> weight, bool votes, double pace);

  // After a pass that has averaged gradients. `divisor` is what each loss was divided by, if that is known;
  // otherwise the weights only shift shares between the batches. Returns the factor for the gradients, which
  // is 0 if no rank had a batch, and the first rank that had one, and whether every rank had each batch.
  std::tuple<double, std::int64_t, bool> settle(std::optional<std::int64_t> divisor);

  // Until then further passes add to the same mean.
  void end_step();

  std::vector<double> paces() const { return paces_; }  // by rank

  // Not a fragment of its own, since Vote must be registered first.
  static void bind(torch::Library& library);

 private:
  struct Tally {
    double weight = 0;
    double batches = 0;
    std::optional<std::int64_t> first_rank;
    bool is_weighted = false;  // by the program, and not only with 0 for a missing batch
    bool is_whole = true;
  };

  void add(const Board::Entries& ballots);
  void choose_unit();

  const c10::intrusive_ptr<Vote> vote_;
  // Weights are divided by this, lest a count of tokens overflow half precision. It is a power of two, so it
  // changes no rounding.
  std::optional<double> unit_;
  Board::Entry unsent_;
  bool has_scaled_ = false;  // a loss of this step
  bool has_cast_ = false;    // a ballot that is not yet in the tally
  Tally tally_;
  std::vector<double> paces_;
};

}  // namespace cgx::strategy
