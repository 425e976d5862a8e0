#pragma once

#include <torch/custom_class.h>

#include <functional>

#include "strategy/step/board.h"

namespace cgx::strategy {

// What the ranks of a run tell each other apart from gradients: their wishes, such as to stop, and their
// synced metrics. A wish is a bit, and one rank's wish is granted for all.
//
// Voting adds no round trip to a step. A ballot is sent without waiting, and read once a step's gradients
// have come after it. Only a rank with a wish waits for its ballot at once. If all have that wish, then all
// are waiting, and it is granted there and then. Otherwise it is granted at the end of the next whole step.
class Vote final : public torch::CustomClassHolder {
 public:
  explicit Vote(std::shared_ptr<group::Group> group) : board_(std::move(group)) {}

  void wish(std::int64_t wishes) { wishes_ |= wishes; }

  using Listener = std::function<void(const Board::Entries&)>;

  // These are collectives. `place` is as in "after a batch", and must be the same on all ranks.
  // A ballot may carry more than wishes. `listener` gets every rank's when they are counted.
  void cast(const std::string& place, Board::Entry entry = {}, Listener listener = {});
  // Returns every rank's number, or nothing to a rank that does not `wait`.
  std::vector<double> poll(const std::string& place, double number, bool wait);
  // Returns the wishes that are granted, the same on all ranks. `after_step` says that gradients have just
  // been reduced, and `wait` that no wish may be put off.
  std::int64_t decide(const std::string& place, bool after_step, bool wait);

  // Waits for the ballots that have been cast. Any rank may do so alone, as it grants nothing.
  void collect();

  // Metrics are matched by their name and their batch, or their epoch. Any rank may leave one out.
  void begin_batch();
  std::int64_t ticket_of_batch() const;
  // Returns a ticket for `read_metric`, without waiting. `loader` is its number, if there are several. A
  // value whose weight is 0 is left out.
  std::int64_t post_metric(const std::string& name, bool of_epoch, std::optional<std::int64_t> loader,
                           double value, double weight);
  // `op` is "mean", "sum", "min" or "max". Returns the value, if any rank gave one, and whether every
  // rank had the metric.
  std::tuple<std::optional<double>, bool> read_metric(std::int64_t ticket, const std::string& name,
                                                      const std::string& op);

 private:
  struct Ballot {
    Board::Time time;
    std::string place;
    Listener listener;
  };

  struct Wishes {
    std::int64_t of_any = 0;
    std::int64_t of_all = -1;
  };

  Board::Time last_time() const;
  Wishes count(const Ballot& ballot);
  std::int64_t count_all();

  Board board_;
  std::int64_t wishes_ = 0;
  std::int64_t collected_ = 0;  // wishes that are yet to be granted
  std::int64_t votes_ = 0;
  std::int64_t batches_ = 0;  // since the last vote
  std::vector<Ballot> uncounted_;
};

}  // namespace cgx::strategy
