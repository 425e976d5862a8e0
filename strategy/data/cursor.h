#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "base/generator.h"

namespace cgx::strategy {

// Counts the batches that one rank draws from its loader in an epoch, and finds the way back to a place in
// it. A batch is drawn into the caller's hand, and taken from there.
//
// Only Python can touch a loader, so the way back is a series of moves, which the caller makes. The quickest
// way that gives the same batches wins: the loader's own state, then its indices, and last reading the
// batches again. Whether a loader has started afresh is seen in its first batch, and never assumed.
class Cursor {
 public:
  struct Loader {
    bool keeps_place = false;     // in a state of its own, and not only in those of its parts
    bool is_predictable = false;  // it has its length, and starts afresh every time
    bool has_indices = false;     // so that batches can be left out without being loaded
    std::int64_t workers = 0;
    bool lasts = false;  // through regroupings, so that a rank misses batches while it is away

    auto fields() { return std::tie(keeps_place, is_predictable, has_indices, workers, lasts); }
  };

  // Before the next batch to be taken.
  struct Position {
    std::int64_t drawn = 0;
    bool has_ended = false;
    std::optional<std::int64_t> first_batch;  // its digest
    std::int64_t missed = 0;                  // batches of the fit, while this rank was away

    auto fields() { return std::tie(drawn, has_ended, first_batch, missed); }
  };

  // Where a fit goes on, and what its checkpoint holds of this rank's place. That may be nothing.
  struct Target {
    std::int64_t batches = 0;  // that the fit has had in the epoch
    bool needs_last = false;   // of those, for its hooks
    bool is_over = false;
    std::optional<std::int64_t> dealt{};  // those that it had had when the place was saved
    std::optional<std::int64_t> drawn{};
    bool has_ended = false;
    std::optional<std::int64_t> first_batch{};
    std::int64_t missed = 0;
    std::optional<double> length{};
    bool has_states = false;  // of the loader or its parts
    bool has_data_module = false;
    bool have_workers_drawn = false;  // random numbers
    bool is_absent = false;           // the rank was away
    bool is_numbered_alike = false;   // its loader was started with this rank and number of ranks

    auto fields() {
      return std::tie(batches, needs_last, is_over, dealt, drawn, has_ended, first_batch, missed, length,
                      has_states, has_data_module, have_workers_drawn, is_absent, is_numbered_alike);
    }
  };

  enum class Move : std::uint8_t {
    kLoadStates,
    kStart,              // with the generators as they were at the epoch's start
    kStartByIndices,     // likewise, and load each batch as often as `loads_of` says
    kRestoreGenerators,  // as they were before the place's next batch was drawn
    kDraw,
    kDrop,  // draw a batch unless one is in hand, and take it
  };

  enum class Way : std::uint8_t {
    kState,
    kIndices,
    kReading,
    kMovedOn,  // by the program, and so it is left alone
    kLost,     // the rank rests until the next epoch
  };

  explicit Cursor(Loader loader) : loader_(loader) {}

  void start();
  // Returns how many batches the epoch has at most. Any more are not drawn, as the loader may be endless.
  // `limit` is Lightning's limit_train_batches.
  double measure(double length, double limit, bool is_fraction);

  bool may_draw() const { return !is_in_hand_ && !at_.has_ended && static_cast<double>(at_.drawn) < limit_; }
  bool is_at_start() const { return at_.drawn == 0; }
  // `digest` is needed only at the start.
  void count(bool has_batch, std::optional<std::int64_t> digest);
  // Returns whether to draw again at once, as only the next batch can tell whether this one is the last.
  bool take();
  bool is_at_end() const { return !is_in_hand_ && !may_draw(); }
  Position position() const;

  // For a loader that has been started and measured. Make each move before asking for the next.
  void go_to(Target target) { moves_ = walk(target); }
  std::optional<Move> next_move() { return moves_.next(); }
  std::int64_t loads_of(std::int64_t batch) const;
  Way way() const { return way_; }

 private:
  Generator<Move> walk(Target target);
  Generator<Move> skip(Target target);
  bool has_begun_as(const Target& target) const;

  const Loader loader_;
  Position at_;  // after the batch in hand
  bool is_in_hand_ = false;
  double length_ = 0;
  double limit_ = 0;
  std::int64_t left_out_ = 0;  // of the length, as an earlier run has drawn them

  Generator<Move> moves_;
  std::int64_t first_wanted_ = 0;
  std::int64_t loads_of_first_ = 1;
  Way way_ = Way::kIndices;
};

}  // namespace cgx::strategy
