// Every kind of loader goes back to every place, and then gives the batches of the unbroken epoch.

#include "strategy/data/cursor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <vector>

namespace cgx::strategy {
namespace {

using Batch = std::int64_t;
using Move = Cursor::Move;
using Way = Cursor::Way;

constexpr int kBatches = 6;
constexpr int kWorkers = 2;

enum class Kind : std::uint8_t {
  kIndexed,
  kIndexedWithWorkers,
  kRandomWorkers,        // a batch depends on how many its worker has loaded
  kSeldomRandomWorkers,  // only a late one does, but they are seen to draw
  kOwnSampler,           // which is not known to start afresh
  kStream,
  kMovedByProgram,  // from its data module's state
  kStreamWithState,
  kLoaderWithState,
};

constexpr std::array kKinds = {Kind::kIndexed,        Kind::kIndexedWithWorkers,
                               Kind::kRandomWorkers,  Kind::kSeldomRandomWorkers,
                               Kind::kOwnSampler,     Kind::kStream,
                               Kind::kMovedByProgram, Kind::kStreamWithState,
                               Kind::kLoaderWithState};

struct Place {
  Cursor::Target target;
  int state = 0;
};

// Does what trainer/source.py does, with numbers for batches.
class Source {
 public:
  explicit Source(Kind kind, bool lasts = false, int shard = 0, int moved_to = 0)
      : kind_(kind),
        shard_(shard),
        first_(kind == Kind::kMovedByProgram ? moved_to : 0),
        cursor_({.keeps_place = kind == Kind::kLoaderWithState,
                 .is_predictable = kind < Kind::kOwnSampler,
                 .has_indices = kind < Kind::kStream,
                 .workers = has_workers() ? kWorkers : 0,
                 .lasts = lasts}) {
    start(false);
    cursor_.measure(length(), 1, true);
  }

  std::optional<Batch> take() {
    draw();
    const std::optional<Batch> batch = std::exchange(in_hand_, std::nullopt);
    if (cursor_.take()) draw();
    return batch;
  }

  std::vector<Batch> rest() {
    std::vector<Batch> batches;
    for (bool is_last = false; const std::optional<Batch> batch = take(); is_last = cursor_.is_at_end()) {
      EXPECT_FALSE(is_last);
      batches.push_back(*batch);
    }
    return batches;
  }

  Place place(int dealt) const {
    const Cursor::Position at = cursor_.position();
    return {{.dealt = dealt,
             .drawn = at.drawn,
             .has_ended = at.has_ended,
             .first_batch = at.first_batch,
             .missed = at.missed,
             .length = length(),
             .has_states = kind_ >= Kind::kStreamWithState,
             .has_data_module = kind_ == Kind::kMovedByProgram,
             .have_workers_drawn = kind_ == Kind::kSeldomRandomWorkers},
            next_ - (in_hand_ ? 1 : 0)};
  }

  Way go_to(const Place& place) {
    cursor_.go_to(place.target);
    while (const std::optional<Move> move = cursor_.next_move()) {
      if (move == Move::kLoadStates) first_ = place.state;
      // A stream reads its state as it goes, and a loader only at its start.
      if (move == Move::kLoadStates && kind_ == Kind::kStreamWithState) next_ = place.state;
      if (move == Move::kStart || move == Move::kStartByIndices) start(move == Move::kStartByIndices);
      if (move == Move::kDraw || move == Move::kDrop) draw();
      if (move != Move::kDrop) continue;
      cursor_.take();
      if (in_hand_) last = std::exchange(in_hand_, std::nullopt);
    }
    return cursor_.way();
  }

  std::optional<Batch> last;
  int loads = 0;

 private:
  bool has_workers() const { return kind_ > Kind::kIndexed && kind_ < Kind::kOwnSampler; }
  double length() const { return kind_ < Kind::kStream ? kBatches : INFINITY; }

  void start(bool by_indices) {
    cursor_.start();
    in_hand_.reset();
    next_ = first_;
    is_by_indices_ = by_indices;
    turn_ = repeats_ = 0;
  }

  void draw() {
    if (!cursor_.may_draw()) return;
    while (is_by_indices_ && cursor_.loads_of(next_) == 0) ++next_;
    if (next_ < kBatches) {
      const bool is_random =
          kind_ == Kind::kRandomWorkers || (kind_ == Kind::kSeldomRandomWorkers && next_ > 3);
      const int worker = has_workers() && next_ > 0 ? turn_ % kWorkers : 0;
      in_hand_ = 10'000 * shard_ + 1000 * worker + (is_random ? 100 * (turn_ / kWorkers) : 0) + next_;
      if (!is_by_indices_ || ++repeats_ >= cursor_.loads_of(next_)) ++next_;
      ++turn_;
      ++loads;
    }
    cursor_.count(in_hand_.has_value(), in_hand_);
  }

  const Kind kind_;
  const int shard_;
  int first_;
  Cursor cursor_;
  std::optional<Batch> in_hand_;
  int next_ = 0;
  int turn_ = 0;
  int repeats_ = 0;
  bool is_by_indices_ = false;
};

// The place may be older than the batch at which the fit goes on, as that of a lost rank is.
Place place_after(Kind kind, int dealt, int batches) {
  Source source(kind);
  for (int i = 0; i < dealt; ++i) source.take();
  Place place = source.place(dealt);
  place.target.batches = batches;
  place.target.is_over = batches == kBatches;
  return place;
}

std::vector<Batch> batches_from(Kind kind, int first) {
  const std::vector<Batch> all = Source(kind).rest();
  return {all.begin() + first, all.end()};
}

TEST(Cursor, GoesOnWithTheBatchesOfTheUnbrokenEpoch) {
  for (const Kind kind : kKinds) {
    for (int batches = 0; batches <= kBatches; ++batches) {
      for (int dealt = std::min(1, batches); dealt <= batches; ++dealt) {
        for (const bool needs_last : {false, true}) {
          SCOPED_TRACE(
              testing::PrintToString(std::tuple(static_cast<int>(kind), batches, dealt, needs_last)));
          Place place = place_after(kind, dealt, batches);
          place.target.needs_last = needs_last;
          Source source(kind, false, 0, place.state);
          source.go_to(place);
          if (needs_last && batches > 0 && (kind <= Kind::kStream || dealt < batches)) {
            EXPECT_EQ(source.last, batches_from(kind, batches - 1)[0]);
          }
          EXPECT_EQ(source.rest(), batches_from(kind, batches));
        }
      }
    }
  }
}

TEST(Cursor, TakesTheQuickestWay) {
  // With the batches that each loads on its way past four. One without a length draws another ahead.
  const std::vector<std::tuple<Kind, Way, int>> cases = {
      {Kind::kIndexed, Way::kIndices, 1},        {Kind::kIndexedWithWorkers, Way::kIndices, 4},
      {Kind::kRandomWorkers, Way::kReading, 7},  {Kind::kSeldomRandomWorkers, Way::kReading, 4},
      {Kind::kOwnSampler, Way::kIndices, 1},     {Kind::kStream, Way::kReading, 5},
      {Kind::kMovedByProgram, Way::kMovedOn, 1}, {Kind::kStreamWithState, Way::kMovedOn, 1},
      {Kind::kLoaderWithState, Way::kState, 1}};
  for (const auto& [kind, way, loads] : cases) {
    Source source(kind, false, 0, 4);
    EXPECT_EQ(source.go_to(place_after(kind, 4, 4)), way) << static_cast<int>(kind);
    EXPECT_EQ(source.loads, loads) << static_cast<int>(kind);
  }
}

TEST(Cursor, CanBeResumedAgainFromWhereItHasGoneOn) {
  for (const Kind kind : kKinds) {
    Source second(kind, false, 0, 2);
    second.go_to(place_after(kind, 2, 2));
    second.take();
    Place place = second.place(3);
    place.target.batches = 3;
    Source third(kind, false, 0, 3);
    third.go_to(place);
    EXPECT_EQ(third.rest(), batches_from(kind, 3)) << static_cast<int>(kind);
  }
}

TEST(Cursor, WithoutAPlaceSkipsOnlyInAPredictableLoader) {
  for (const auto& [kind, first] : {std::pair(Kind::kIndexed, 2), {Kind::kStream, 0}}) {
    Source source(kind);
    source.go_to({{.batches = 2}});
    EXPECT_EQ(source.rest(), batches_from(kind, first));
  }
}

TEST(Cursor, OfARankThatReturnsGoesOnWhereItLeftOffIfItHasItsShard) {
  for (const Kind kind : {Kind::kStream, Kind::kStreamWithState, Kind::kLoaderWithState}) {
    for (const bool is_numbered_alike : {false, true}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(static_cast<int>(kind), is_numbered_alike)));
      Place place = place_after(kind, 2, 5);
      place.target.is_absent = true;
      place.target.is_numbered_alike = is_numbered_alike;
      Source source(kind, true);
      EXPECT_NE(source.go_to(place), Way::kLost);
      EXPECT_EQ(source.place(5).target.missed, 3);
      EXPECT_EQ(source.rest(), batches_from(kind, 2));
      if (is_numbered_alike) continue;

      Source other(kind, true, 1);
      EXPECT_EQ(other.go_to(place), Way::kLost);
      EXPECT_TRUE(other.last);
      EXPECT_THAT(other.rest(), testing::IsEmpty());
    }
  }
}

TEST(Cursor, HasLightningsLimit) {
  Cursor cursor({});
  EXPECT_EQ(cursor.measure(7, 0.5, true), 3);
  EXPECT_EQ(cursor.measure(7, 5, false), 5);
  EXPECT_EQ(cursor.measure(7, 9, false), 7);
  EXPECT_EQ(cursor.measure(INFINITY, 5, false), 5);
  EXPECT_EQ(cursor.measure(INFINITY, 1, true), INFINITY);
}

}  // namespace
}  // namespace cgx::strategy
