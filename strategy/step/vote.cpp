#include "strategy/step/vote.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>

#include "ops/c10d/bindings.h"
#include "ops/group/description.h"
#include "strategy/step/weights.h"

namespace cgx::strategy {
namespace {

// The times between two votes: one for each batch, one for each loader's epoch, and last the vote's own.
constexpr Board::Time kTimesPerVote = 1 << 22;
constexpr Board::Time kMostLoaders = 1 << 12;
constexpr std::int64_t kAnyWish = 0xffffffff;

std::string purpose_of_metric(const std::string& name) {
  return "the synced metric '" + name + "'";
}

}  // namespace

Board::Time Vote::last_time() const {
  return (votes_ + 1) * kTimesPerVote - 1;
}

void Vote::cast(const std::string& place, Board::Entry entry, Listener listener) {
  uncounted_.push_back({last_time(), place, std::move(listener)});
  entry.value = static_cast<double>(static_cast<std::int64_t>(entry.value) | wishes_);
  board_.post(last_time(), place, entry, "the vote " + place);
  ++votes_;
  batches_ = 0;
}

std::vector<double> Vote::poll(const std::string& place, double number, bool wait) {
  const auto numbers = std::make_shared<std::vector<double>>();
  cast(place, {.weight = number}, [numbers](const Board::Entries& ballots) {
    for (const std::optional<Board::Entry>& each : ballots) numbers->push_back(each ? each->weight : 0);
  });
  if (wait) collect();
  return *numbers;
}

std::int64_t Vote::decide(const std::string& place, bool after_step, bool wait) {
  std::int64_t granted = after_step ? count_all() : 0;
  cast(place);
  if (wait || granted != 0 || (wishes_ != 0 && count(uncounted_.back()).of_all != 0)) granted |= count_all();
  wishes_ &= ~granted;
  return granted;
}

Vote::Wishes Vote::count(const Ballot& ballot) {
  const std::string purpose = "the vote " + ballot.place;
  Wishes wishes;
  for (const std::optional<Board::Entry>& entry : board_.read(ballot.time, ballot.place, purpose)) {
    if (!entry) {
      // That rank voted somewhere else. A call that only this place makes lets the group say who is where.
      const group::Purpose label(purpose, purpose);
      if (board_.group().checks_agreement()) board_.group().all_reduce_exactly({at::zeros(1)}, {})->wait();
      TORCH_CHECK(false, "cgx: the ranks made different calls: not all of them came to ", purpose);
    }
    const std::int64_t own = static_cast<std::int64_t>(entry->value) & kAnyWish;
    wishes.of_any |= own;
    wishes.of_all &= own;
  }
  return wishes;
}

void Vote::collect() {
  for (const Ballot& ballot : std::exchange(uncounted_, {})) {
    collected_ |= count(ballot).of_any;
    if (ballot.listener) ballot.listener(board_.read(ballot.time, ballot.place, ""));
  }
}

std::int64_t Vote::count_all() {
  collect();
  return std::exchange(collected_, 0);
}

void Vote::begin_batch() {
  batches_ = std::min(batches_ + 1, kTimesPerVote - kMostLoaders - 3);
  board_.forget_before(uncounted_.empty() ? votes_ * kTimesPerVote : uncounted_.front().time);
}

std::int64_t Vote::ticket_of_batch() const {
  return votes_ * kTimesPerVote + batches_;
}

std::int64_t Vote::post_metric(const std::string& name, bool of_epoch, std::optional<std::int64_t> loader,
                               double value, double weight) {
  const Board::Time time =
      of_epoch ? last_time() - 1 - kMostLoaders + std::min(loader.value_or(kMostLoaders), kMostLoaders)
               : ticket_of_batch();
  board_.post(time, name, {.value = value, .weight = weight}, purpose_of_metric(name));
  return time;
}

std::tuple<std::optional<double>, bool> Vote::read_metric(std::int64_t ticket, const std::string& name,
                                                          const std::string& op) {
  Board::Entry total;
  bool is_whole = true;
  for (const std::optional<Board::Entry>& entry : board_.read(ticket, name, purpose_of_metric(name))) {
    is_whole &= entry.has_value();
    if (!entry || entry->weight == 0) continue;
    if (op == "mean" || op == "sum") {
      total.value += entry->value;
    } else if (total.weight == 0 || std::isnan(entry->value) ||
               (op == "min" ? entry->value < total.value : entry->value > total.value)) {
      total.value = entry->value;
    }
    total.weight += entry->weight;
  }
  if (total.weight == 0) return {std::nullopt, is_whole};
  return {op == "mean" ? total.value / total.weight : total.value, is_whole};
}

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.class_<Vote>("_Vote")
      .def(torch::init([](const adapter::ProcessGroupPtr& process_group) {
        return c10::make_intrusive<Vote>(adapter::group_of(*process_group));
      }))
      .def("wish", &Vote::wish)
      .def("poll", &Vote::poll)
      .def("decide", &Vote::decide)
      .def("collect", &Vote::collect)
      .def("begin_batch", &Vote::begin_batch)
      .def("ticket_of_batch", &Vote::ticket_of_batch)
      .def("post_metric", &Vote::post_metric)
      .def("read_metric", &Vote::read_metric);
  Weights::bind(library);
}

}  // namespace cgx::strategy
