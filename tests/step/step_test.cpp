// Whole fits over a fake team. A seed gives the ranks, their batches, weights and wishes, and their order.

#include "strategy/step/step.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "tests/step/fake_team.h"

namespace cgx::strategy {
namespace {

using Scope = Team::Scope;
using Supply = Step::Supply;
using enum Step::Moment;
using testing::Each;

struct Batch {
  double gradient = 0;
  std::optional<std::int64_t> share{};
  std::optional<double> weight{};
  bool is_on_device = false;  // if the step takes it there
  bool is_weighed_early = false;
  bool is_skipped = false;
  std::array<Wishes, 3> wishes{};  // before the backward pass, after it, and after the batch
  bool logs_more = false;

  double counts() const { return share == 0 || is_skipped ? 0 : weight.value_or(share.value_or(1)); }
};

// One batch of every rank.
struct Row {
  std::vector<Batch> batches;
  int epoch = 0;
  int number = 0;  // within it
  bool ends_epoch = false;
  bool ends_step = false;
  bool is_apart = false;
  bool is_in_touch = true;
};

// How the program accumulates. The Trainer divides each loss, and a loop of one's own may average each pass.
enum class Loop : std::uint8_t { kTrainer, kOwn, kOwnAveragingAlways };

struct Plan {
  explicit Plan(unsigned seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    hosts.resize(1 + below(4));
    for (int& host : hosts) host = below(2);
    loop = static_cast<Loop>(std::max(0, below(4) - 1));
    accumulation = 1 + below(3);
    const bool are_equal = below(2) == 0;
    const bool has_shares = below(4) == 0;
    const int weighed = below(3);  // of two batches
    const int skipped = below(3);  // of five
    const int wishful = below(3);  // of twenty moments
    const double scale = std::pow(1000, below(3) - 1);
    const int warmup = below(3) == 0 ? below(3) : 100;
    const int reunion = below(3) == 0 ? warmup + 2 : 100;  // as when an early checkpoint is loaded
    const int round = 1 + below(3);

    int steps = 0;
    for (std::vector<int>& supply : supplies) {
      supply.assign(hosts.size(), 1 + below(5));
      for (int& count : supply) count = are_equal ? count : below(6);
      const int length = std::ranges::max(supply);
      for (int number = 0; number < length; ++number) {
        Row& row = rows.emplace_back();
        row.epoch = static_cast<int>(&supply - supplies.data());
        row.number = number;
        row.ends_epoch = number + 1 == length;
        row.ends_step = row.ends_epoch || (number + 1) % accumulation == 0;
        row.is_apart = steps >= warmup && steps < reunion;
        steps += row.ends_step ? 1 : 0;
        row.is_in_touch = !row.is_apart || (row.ends_step && steps % round == 0);
        for (const int count : supply) {
          Batch& batch = row.batches.emplace_back(Batch{.gradient = below(2001) / 100.0 - 10});
          if (has_shares) batch.share = 1 + below(8);
          if (number >= count) batch.share = 0;
          if (below(2) < weighed) batch.weight = scale * below(50);
          batch.is_on_device = below(4) == 0;
          batch.is_weighed_early = below(2) == 0;
          batch.is_skipped = below(5) < skipped;
          batch.logs_more = below(10) == 0;
          for (Wishes& wishes : batch.wishes) wishes = below(20) < wishful ? 1 << below(6) : 0;
        }
        if (below(20) >= 2 * wishful) continue;
        for (Batch& batch : row.batches) batch.wishes[1] |= kStop;  // as all follow one synced metric
      }
    }
  }

  int size() const { return static_cast<int>(hosts.size()); }
  bool are_together(int row, int one, int other) const {
    return !rows[row].is_apart || hosts[one] == hosts[other];
  }

  std::vector<int> hosts;  // by rank
  Loop loop;
  int accumulation;
  std::array<std::vector<int>, 2> supplies;  // by epoch and rank
  std::vector<Row> rows;
};

// What one process would make of the step that ends with `last`.
struct Mean {
  Mean(const Plan& plan, int last, int rank) {
    const int passes = plan.rows[last].number % plan.accumulation + 1;
    double sum = 0;
    bool is_plain = true;
    for (int row = last - passes + 1; row <= last; ++row) {
      for (int other = 0, member = 0; other < plan.size(); ++other) {
        if (!plan.are_together(last, rank, other)) continue;
        const Batch& batch = plan.rows[row].batches[other];
        sum += batch.counts() * batch.gradient;
        weight += batch.counts();
        is_plain &= !batch.share && !batch.weight && !batch.is_skipped;
        if (batch.counts() > 0) first_rank = std::min(first_rank, member);
        ++member;
      }
    }
    // A loop that does not divide its losses adds its passes up, and Lightning's short step is a small one.
    const double steps = plan.loop != Loop::kTrainer ? passes
                         : is_plain                  ? 1.0 * passes / plan.accumulation
                                                     : 1;
    gradient = weight > 0 ? steps * sum / weight : 0;
  }

  double gradient = 0;
  double weight = 0;
  int first_rank = std::numeric_limits<int>::max();
};

std::vector<PlacePart> place_at(int rank, int row) {
  std::vector<PlacePart> parts = {{"rank", to_blob(rank)}, {"row", to_blob(row)}};
  if (row % 3 == 1) parts.push_back({"sometimes", to_blob(row)});
  return parts;
}

// One rank, which makes the events that the Trainer does and checks the answers that it can by itself.
class Rank {
 public:
  struct Log {
    std::vector<std::pair<int, Wishes>> wished;  // each with the number of answers before it
    std::vector<Wishes> granted;                 // by every answer
    std::vector<int> rows;                       // of those, or -1 for a boundary
    int steps = 0;
    int ordinary_batches = 0;
  };

  Rank(const Plan& plan, const std::shared_ptr<FakeJob::Member>& team, Log& log, int moments_to_live)
      : plan_(plan), team_(*team), step_(team), log_(log), moments_to_live_(moments_to_live) {}

  void fit() {
    answer(step_.boundary("before training"), -1);
    for (int epoch = 0; epoch < std::ssize(plan_.supplies); ++epoch) {
      for (int number = 0; draw(plan_.supplies[epoch], number); ++number) {
        train(plan_.rows[row_]);
        if (plan_.rows[row_++].ends_epoch) break;
      }
      step_.places().offer(place_at(team_.rank(), row_));
      answer(step_.boundary("after an epoch"), -1);
      check_places(row_);
    }
  }

 private:
  bool draw(const std::vector<int>& supply, int number) {
    const auto supply_of = [&](int count) { return static_cast<Supply>(std::clamp(count - number, 0, 2)); };
    const Supply own = supply_of(supply[team_.rank()]);
    const bool is_first = row_ == 0;
    team_.round_trips = 0;
    const auto [most, lender] = step_.draw(own, is_first, false);
    EXPECT_EQ(team_.round_trips, own == Supply::kBatch && !is_first ? 0 : 1);
    EXPECT_EQ(most, supply_of(std::ranges::max(supply)));
    EXPECT_EQ(lender.has_value(), is_first && most != Supply::kNothing && std::ranges::min(supply) == 0);
    EXPECT_TRUE(!lender || supply[*lender] > 0);
    return most != Supply::kNothing;
  }

  void train(const Row& row) {
    const Batch& batch = row.batches[team_.rank()];
    team_.round_trips = team_.waits_for_world = 0;
    const bool has_unit = has_unit_;
    if (batch.is_weighed_early) weigh(batch);
    step_.begin_batch(batch.share);
    step_.set_apart(row.is_apart);
    if (!batch.is_weighed_early) weigh(batch);
    if (batch.is_skipped) step_.skip_batch(false);
    step_.note_metric("loss");
    if (batch.logs_more) step_.note_metric("accuracy");
    step_.places().offer(place_at(team_.rank(), row_));

    wish(batch.wishes[0]);
    backward(row, batch);
    wish(batch.wishes[1]);
    if (row.ends_step) commit(row);
    step_.set_apart(false);
    const bool is_wishing = wishes_ != 0;
    answer(step_.end_batch(row.ends_step, row.is_in_touch), row_);
    if (plan_.loop == Loop::kTrainer) step_.forget_weight();
    wish(batch.wishes[2]);

    if (!row.is_in_touch) {
      EXPECT_EQ(team_.waits_for_world, 0);
    } else if (has_unit && !row.is_apart && !is_wishing && log_.granted.back() == 0) {
      EXPECT_EQ(team_.round_trips, 0);
      ++log_.ordinary_batches;
    }
  }

  void weigh(const Batch& batch) {
    // A weight of 0 on a device is the one skipped batch that the host cannot see.
    const bool is_on_device = batch.is_on_device && batch.weight > 0 && step_.takes_weights_on_device();
    if (batch.weight) step_.weigh(is_on_device ? std::nullopt : batch.weight);
  }

  void backward(const Row& row, const Batch& batch) {
    const bool averages = row.ends_step || plan_.loop == Loop::kOwnAveragingAlways;
    std::optional<std::int64_t> divisor;
    if (plan_.loop == Loop::kTrainer) divisor = plan_.accumulation;
    const Step::Scales scales = step_.before_backward(averages, team_.rank());
    const double on_device = scales.needs_device ? batch.weight.value_or(NAN) : 1;
    weight_on_device_ += scales.needs_device ? on_device : 0;
    gradient_ = gradient_ / std::exchange(factor_, 1) * scales.gradients +
                scales.loss * on_device * batch.gradient / divisor.value_or(1);
    if (!averages) return;

    const Scope scope = row.is_apart ? Scope::kHost : Scope::kWorld;
    std::vector<double> members;
    bool metrics_differ = false;
    for (int other = 0; other < plan_.size(); ++other) {
      if (!plan_.are_together(row_, team_.rank(), other)) continue;
      members.push_back(other);
      metrics_differ |= row.batches[other].logs_more != batch.logs_more;
    }
    gradient_ = team_.sum(scope, gradient_) / static_cast<double>(members.size());
    mean_ = step_.after_backward(divisor);
    const double weight = mean_.weight + (mean_.needs_device ? team_.sum(scope, weight_on_device_) : 0);
    factor_ = weight > 0 ? mean_.numerator / weight : 1;
    gradient_ *= factor_;
    has_unit_ |= weight > 0;
    EXPECT_EQ(step_.paces(), members);
    EXPECT_EQ(step_.take_metrics_differ(), metrics_differ);
  }

  void commit(const Row& row) {
    const Mean expected(plan_, row_, team_.rank());
    EXPECT_EQ(team_.unread["before a backward pass"], 0);
    EXPECT_EQ(step_.may_commit(), expected.weight > 0);
    EXPECT_NEAR(gradient_, expected.gradient, 1e-9);
    EXPECT_EQ(mean_.first_rank, expected.weight > 0 ? expected.first_rank : 0);
    const double work = step_.take_work() * static_cast<double>(step_.paces().size());
    EXPECT_TRUE(mean_.needs_device ? work > 0 : std::abs(work - expected.weight) < 1e-9);
    step_.end_step();
    ++log_.steps;
    gradient_ = weight_on_device_ = 0;
    if (!row.is_apart) check_places(row_);
  }

  void check_places(int row) {
    step_.places().keep();
    ASSERT_EQ(std::ssize(step_.places().kept()), plan_.size());
    for (int rank = 0; rank < plan_.size(); ++rank) {
      const auto& place = step_.places().kept()[rank];
      const std::vector<PlacePart> parts = place_at(rank, row);
      ASSERT_TRUE(place && place->size() == parts.size());
      for (const PlacePart& part : parts) EXPECT_TRUE(*place->at(part.name) == part.contents) << part.name;
    }
  }

  void wish(Wishes wishes) {
    if (moments_to_live_-- == 0) throw std::runtime_error("killed");
    step_.wish(wishes);
    wishes_ |= wishes;
    if (wishes != 0) log_.wished.emplace_back(std::ssize(log_.granted), wishes);
  }

  void answer(Wishes granted, int row) {
    log_.granted.push_back(granted);
    log_.rows.push_back(row);
    wishes_ &= ~granted;
  }

  const Plan& plan_;
  FakeJob::Member& team_;
  Step step_;
  Log& log_;
  int moments_to_live_;

  int row_ = 0;
  Wishes wishes_ = 0;
  bool has_unit_ = false;
  double gradient_ = 0;
  double factor_ = 1;
  double weight_on_device_ = 0;
  Step::Mean mean_;
};

// Each wish is granted once, and by the end of the next whole step after which the hosts are in touch.
void check_wishes(const Plan& plan, const std::vector<Rank::Log>& logs) {
  const auto& [wished, granted, rows, steps, ordinary_batches] = logs[0];
  std::vector<Wishes> open(logs.size());
  Wishes due = 0;
  for (int answer = 0; answer < std::ssize(granted); ++answer) {
    Wishes of_any = 0;
    Wishes of_all = ~0;
    for (std::size_t rank = 0; rank < logs.size(); ++rank) {
      for (const auto& [before, wishes] : logs[rank].wished) open[rank] |= before == answer ? wishes : 0;
      of_any |= open[rank];
      of_all &= open[rank];
      open[rank] &= ~granted[answer];
    }
    const Row* const row = rows[answer] < 0 ? nullptr : &plan.rows[rows[answer]];
    const Wishes least = row == nullptr ? of_any : row->is_in_touch ? of_all | (row->ends_step ? due : 0) : 0;
    EXPECT_EQ(granted[answer] & least, least) << "answer " << answer;
    EXPECT_EQ(granted[answer] & ~of_any, 0) << "answer " << answer;
    if (row == nullptr || row->is_in_touch) due = of_any & ~granted[answer];
  }
}

TEST(Step, GivesTheMeanOfOneProcessAndGrantsEveryWishOnAllRanksAlike) {
  int ordinary_batches = 0;
  for (unsigned seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const Plan plan(seed);
    std::vector<Rank::Log> logs(plan.size());
    const std::vector<std::string> errors = FakeJob(plan.hosts, seed).run([&](const auto& team) {
      Rank(plan, team, logs[team->rank()], -1).fit();
    });
    ASSERT_THAT(errors, Each(""));
    for (const Rank::Log& log : logs) {
      EXPECT_EQ(log.granted, logs[0].granted);
      EXPECT_EQ(log.steps, std::ranges::count_if(plan.rows, &Row::ends_step));
      ordinary_batches += log.ordinary_batches;
    }
    check_wishes(plan, logs);
  }
  EXPECT_GT(ordinary_batches, 5000);
}

TEST(Step, LeavesRanksAtMostOneRightStepApartAfterAFault) {
  int uneven_ends = 0;
  for (unsigned seed = 10'000; seed < 11'000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const Plan plan(seed);
    if (plan.rows.empty()) continue;
    const auto victim = static_cast<int>(seed % plan.size());
    const auto moment = static_cast<int>(seed / 4 % (3 * plan.rows.size()));
    std::vector<Rank::Log> logs(plan.size());
    std::vector<std::string> errors = FakeJob(plan.hosts, seed).run([&](const auto& team) {
      Rank(plan, team, logs[team->rank()], team->rank() == victim ? moment : -1).fit();
    });
    EXPECT_EQ(errors[victim], "killed");
    errors.erase(errors.begin() + victim);
    EXPECT_THAT(errors, Each("the job is broken"));
    for (int rank = 0; rank < plan.size(); ++rank) {
      const Rank::Log& log = logs[rank];
      const Rank::Log& lost = logs[victim];
      const std::size_t shared = std::min(log.granted.size(), lost.granted.size());
      EXPECT_TRUE(std::equal(log.granted.begin(), log.granted.begin() + shared, lost.granted.begin()));
      if (plan.hosts[rank] != plan.hosts[victim] && std::ranges::any_of(plan.rows, &Row::is_apart)) continue;
      for (int other = 0; other < plan.size(); ++other)
        EXPECT_TRUE(plan.hosts[other] != plan.hosts[victim] || std::abs(log.steps - logs[other].steps) <= 1);
      uneven_ends += log.steps != lost.steps ? 1 : 0;
    }
  }
  EXPECT_GT(uneven_ends, 100);
}

std::vector<std::string> on_two_ranks(const std::function<void(Step&, int)>& program) {
  return FakeJob({0, 0}, 0).run([&](const auto& team) {
    Step step(team);
    program(step, team->rank());
  });
}

TEST(Step, RefusesAStepInWhichNoLossHasAGraph) {
  for (const int lacking : {1, 2}) {
    const auto program = [&](Step& step, int rank) {
      step.begin_batch(std::nullopt);
      step.skip_batch(rank < lacking);
      step.before_backward(true, 0);
      if (lacking == 2) {
        EXPECT_THAT([&] { step.after_backward(1); },
                    testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("no rank's loss")));
      } else {
        step.after_backward(1);
        EXPECT_FALSE(step.may_commit());
      }
    };
    EXPECT_THAT(on_two_ranks(program), Each(""));
  }
}

TEST(Step, RefusesAWeightThatIsNegativeOrNotFinite) {
  for (const double weight : {-1.0, 1.0 * NAN, 1.0 * INFINITY}) {
    EXPECT_THAT(on_two_ranks([&](Step& step, int) { step.weigh(weight); }),
                Each(testing::HasSubstr("takes a finite number")));
  }
}

TEST(Step, CountsWeightsInAUnitThatHalfPrecisionCanHold) {
  const auto program = [](Step& step, int rank) {
    for (int batch = 0; batch < 3; ++batch) {
      step.begin_batch(std::nullopt);
      step.weigh(rank == 0 ? 1e6 : 3e6);
      EXPECT_EQ(step.before_backward(true, 0).loss, (rank == 0 ? 1e6 : 3e6) / (1 << 21));
      step.after_backward(1);
      step.end_step();
    }
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

TEST(Step, HoldsActionsThatSaveUntilTheStepIsWhole) {
  const auto program = [](Step& step, int rank) {
    step.wish(rank == 0 ? kRescue | kStop : kRequeue);
    EXPECT_EQ(step.boundary("here"), kRescue | kStop | kRequeue);
    EXPECT_EQ(step.take_actions(kAfterBatch, false), 0);
    EXPECT_EQ(step.take_actions(kAfterBatch, true), kRescue | kRequeue);
    EXPECT_EQ(step.take_actions(kAfterBatch, true), 0);

    step.wish(rank == 0 ? kHasRequeued : kRequeue | kTerminate);
    step.boundary("here");
    for (const bool has_stepped : {false, true, true})
      EXPECT_EQ(step.take_actions(kAfterBatch, has_stepped), kTerminate);
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

TEST(Step, EndsNeitherBeforeAValidationNorForAReturnAfterAnEpoch) {
  const auto program = [](Step& step, int rank) {
    step.wish(rank == 0 ? kTerminate | kRescue : kRegroup);
    step.boundary("here");
    EXPECT_EQ(step.take_actions(kBeforeValidation, false), 0);
    EXPECT_EQ(step.take_actions(kBeforeValidation, true), kRescue);
    EXPECT_EQ(step.take_actions(kAfterEpoch, true), kTerminate);
    EXPECT_EQ(step.take_actions(kAfterBatch, true), kTerminate | kRegroup);
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

TEST(Step, EndsWhenAllOptimizersHaveHadTheirTurnOrOneHasItsSecond) {
  const auto program = [](Step& step, int /*rank*/) {
    std::int64_t model = 0;
    const auto ends = [&](const std::string& order, const std::vector<std::int64_t>& own) {
      std::string marked;
      ++model;
      for (const char optimizer : order) marked += step.end_turn(model, optimizer, own) ? '|' : optimizer;
      return marked;
    };
    EXPECT_EQ(ends("aaa", {'a'}), "|||");
    EXPECT_EQ(ends("abba", {'a', 'b'}), "a|b|");
    EXPECT_EQ(ends("aaaaa", {'a', 'b'}), "a|a|a");
    EXPECT_EQ(ends("axbxx", {'a', 'b'}), "ax|xx");
    EXPECT_EQ(ends("xx", {}), "xx");
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

TEST(Step, GivesEachModelThatEndsItTheSameWork) {
  const auto program = [](Step& step, int rank) {
    for (const double weight : {2, 6}) {
      step.begin_batch(std::nullopt);
      step.weigh(rank * weight);
      step.before_backward(true, 0);
      step.after_backward(std::nullopt);
      step.end_step();
      for (const int model : {1, 2}) EXPECT_EQ(step.end_turn(model, model, {model}), weight / 2);
    }
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

TEST(Step, DealsALastBatchForGradientsThatHaveBeenAccumulated) {
  const auto program = [](Step& step, int /*rank*/) {
    EXPECT_EQ(step.draw(Supply::kNothing, false, true).supply, Supply::kLastBatch);
    EXPECT_EQ(step.draw(Supply::kNothing, false, false).supply, Supply::kNothing);
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

TEST(Step, BelievesOnlyTheLengthsOfPredictableLoaders) {
  struct Case {
    std::array<double, 2> lengths;
    bool is_second_predictable;
    std::tuple<double, bool, bool> expected;
  };
  const std::vector<Case> cases = {
      {{4, 4}, true, {4, false, false}}, {{4, 5}, true, {5, true, false}},
      {{0, 5}, true, {5, true, true}},   {{0, 0}, true, {0, false, false}},
      {{4, 4}, false, {4, true, true}},  {{INFINITY, INFINITY}, true, {INFINITY, true, true}}};
  const auto program = [&](Step& step, int rank) {
    for (const Case& each : cases) {
      const auto [length, may_differ, may_be_empty] =
          step.start_loader("here", each.lengths.at(rank), rank == 0 || each.is_second_predictable);
      EXPECT_EQ(std::tuple(length, may_differ, may_be_empty), each.expected) << &each - cases.data();
    }
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

TEST(Step, KeepsAHugePlaceOutOfEvenItsFirstRecord) {
  const auto program = [](Step& step, int rank) {
    step.places().offer({{"buffer", Blob(rank == 0 ? 17 << 20 : 1)}});
    step.boundary("before training");
    step.places().keep();
    EXPECT_THAT(step.places().kept(), testing::ElementsAre(nullptr, testing::NotNull()));
  };
  EXPECT_THAT(on_two_ranks(program), Each(""));
}

}  // namespace
}  // namespace cgx::strategy
