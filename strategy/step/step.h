#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "strategy/step/places.h"
#include "strategy/step/team.h"
#include "strategy/step/weights.h"

namespace cgx::strategy {

// Decides everything about a training step. The Trainer, Fabric and register_hook only turn their hooks into
// its events, which come in this order, and carry out its answers:
//
//   start_loader
//   draw                              for a loader that may run out earlier on some ranks
//   begin_batch, and perhaps weigh
//   before_backward, after_backward   for each pass
//   may_commit, end_step              around the optimizer's step
//   end_batch                         or end_turn, where the program has its own loop
//   boundary                          wherever the program stands between steps
//
// `may_commit` is the commit point. Before it nothing that the step did counts, and after it all does.
// A backward pass that the program makes by itself goes unseen, and then the step has no record.
//
// The ranks exchange one record for a step. It leaves before the pass that averages the gradients, and is
// read once those have come, so it adds no round trip. A wish may also arise after that, so a batch ends with
// a ballot. Only a rank with a wish waits for it. If all have that wish, then all are waiting, and it is
// granted there and then. Otherwise it is granted at the end of the next whole step.
//
// All ranks must make the same events. `wish` is safe on any thread.
class Step {
 public:
  // What a rank's loader has given.
  enum class Supply : std::uint8_t { kNothing, kLastBatch, kBatch };

  // The ranks' loaders, taken together.
  struct Loaders {
    double length;      // the longest, which may be infinite
    bool may_differ;    // so each batch needs a `draw`
    bool may_be_empty;  // on one rank, while another has batches

    auto fields() { return std::tie(length, may_differ, may_be_empty); }
  };

  struct Deal {
    Supply supply;              // the most that any rank has
    std::optional<int> lender;  // the rank that must lend its batch, since another has never had one

    auto fields() { return std::tie(supply, lender); }
  };

  struct Scales {
    double loss;
    double gradients;   // for those that earlier passes of this step have left
    bool needs_device;  // the batch's weight is there, and comes on top of `loss`

    auto fields() { return std::tie(loss, gradients, needs_device); }
  };

  // The averaged gradients are to be scaled by `numerator` over the total weight.
  struct Mean {
    double numerator = 0;
    double weight = 0;
    bool needs_device = false;  // for the rest of the weight
    int first_rank = 0;         // that had a batch, and whose buffers count

    auto fields() { return std::tie(numerator, weight, needs_device, first_rank); }
  };

  // Where a program stands when it could act on wishes.
  enum class Moment : std::uint8_t { kAfterBatch, kBeforeValidation, kAfterEpoch };

  explicit Step(std::shared_ptr<Team> team) : team_(std::move(team)), places_(team_->size()) {}

  void wish(Wishes wishes) { wishes_ |= wishes; }

  // Returns every rank's numbers. This takes a round trip.
  std::vector<std::vector<double>> poll(const std::string& place, const std::vector<double>& numbers);

  // Waits for the ranks that this one trains with: all, or its host's where hosts may train apart.
  void meet_within_host(const std::string& place) { team_->exchange(Team::Scope::kHost, place, {})->wait(); }

  // Only a predictable loader is believed to have its length. This takes a round trip.
  Loaders start_loader(const std::string& place, double length, bool is_predictable);

  // A rank that has a batch and another to come does not wait, except in a loader's first draw. Gradients
  // that have been accumulated need a last batch to be stepped in, so `is_amid_step` never gets nothing.
  Deal draw(Supply own, bool is_first, bool is_amid_step);

  // While hosts train apart, weights and metrics stay within the host.
  void set_apart(bool is_apart);

  // `share` is the batch's number of samples if that is its weight, or 0 for a stand-in.
  void begin_batch(std::optional<std::int64_t> share);

  // A weight belongs to the batch that is under way, or else to the next. Without a value it is on a device.
  void weigh(std::optional<double> weight);
  // The first weights are needed on the host, to choose their unit.
  bool takes_weights_on_device() const { return weights_.is_unit_weighted(); }
  void skip_batch(bool lacks_graph) { batch_ = {.weight = 0, .lacks_graph = lacks_graph}; }
  // The batch's weight is its own no longer, whether or not a pass has used it.
  void forget_weight() { batch_ = {}; }
  bool expects_weights() const { return weights_.is_in_use() || batch().weight || batch_.is_on_device; }

  // Counts a synced metric in the digest by which the ranks see that they have not all logged the same.
  void note_metric(const std::string& name);
  // Whether they had not, by the last record or boundary. It is true once, and on all ranks alike.
  bool take_metrics_differ() { return std::exchange(metrics_differ_, false); }

  Places& places() { return places_; }

  Scales before_backward(bool averages, double pace);
  // Call this only after a pass that has averaged the gradients. Throws if no rank's loss had a graph.
  Mean after_backward(std::optional<std::int64_t> divisor);
  const std::vector<double>& paces() const { return paces_; }

  // False if no rank had a batch.
  bool may_commit() const { return !is_void_; }
  void end_step();
  // For the outer optimizer: the weight of the batches since the last call, as a mean over the ranks that
  // have averaged them. Each of those may hold another shard, and all must count alike.
  double take_work() { return std::exchange(work_, 0); }

  // An optimizer has stepped, and `own` are those that update the model. The model's step ends when all of
  // them have had their turn, or one has its second. This then returns the step's work.
  std::optional<double> end_turn(std::int64_t model, std::int64_t optimizer,
                                 const std::vector<std::int64_t>& own);

  // These return the wishes that are granted. `has_stepped` is false amid accumulated batches. Hosts that are
  // not in touch leave their wishes until they are.
  Wishes end_batch(bool has_stepped, bool are_hosts_in_touch);
  Wishes boundary(const std::string& place);

  // Of those, the ones to act on now. A checkpoint has no room for accumulated gradients.
  Wishes take_actions(Moment moment, bool has_stepped);

 private:
  struct Sent {
    Team::ExchangePtr exchange;
    Team::Scope scope;
    bool has_loads;
  };

  Weights::Batch batch() const;
  void send(Team::Scope scope, const std::string& place, Record record, bool is_rare = false);
  void send_step(double pace);
  void receive(bool only_loads);
  Wishes grant();

  const std::shared_ptr<Team> team_;
  Team::Scope scope_ = Team::Scope::kWorld;
  bool was_apart_ = false;  // in the last backward pass
  std::deque<Sent> unread_;

  std::optional<std::int64_t> share_;
  Weights::Batch batch_;
  bool is_weight_used_ = false;
  bool is_void_ = false;  // no rank had a batch in the last pass; several optimizers may ask
  Weights weights_;
  double unsent_work_ = 0;
  double work_ = 0;
  std::vector<double> paces_;
  std::map<std::int64_t, std::set<std::int64_t>> turns_;  // the optimizers that have had theirs, by model
  double work_of_turns_ = 0;                              // of one step, which several models may end

  std::int64_t metrics_ = 0;
  bool metrics_differ_ = false;
  Places places_;

  std::atomic<Wishes> wishes_ = 0;
  Wishes heard_ = 0;    // and yet to be granted
  Wishes granted_ = 0;  // and yet to be acted on
};

}  // namespace cgx::strategy
