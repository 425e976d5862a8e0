#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

namespace cgx::strategy {

// Finds out which batch a program with its own loop is training on. It may draw ahead, or skip batches, so a
// batch is known by its tensors when it reaches a model. If the model gets other tensors, it is the oldest
// batch that the program still holds, or else the latest.
//
// The caller numbers its loaders, and their iterations. This is safe on any thread, as a program may draw on
// another than it trains on.
class Draws {
 public:
  // Returns a tensor's address, or null once the program has dropped it.
  using Tensor = std::function<const void*()>;

  struct Batch {
    std::int64_t iteration = 0;
    std::int64_t number = 0;  // within that
    std::optional<std::int64_t> share{};

    auto fields() { return std::tie(iteration, number, share); }
  };

  struct Beginning {
    std::optional<Batch> batch;            // unless it has come from none of the loaders
    std::vector<std::int64_t> iterations;  // of training, that have given it or the batches skipped for it

    auto fields() { return std::tie(batch, iterations); }
  };

  explicit Draws(bool has_global_batch) : has_global_batch_(has_global_batch) {}

  // Fabric does not say what a loader is for, so that is judged when it is started.
  bool is_for_training(std::int64_t loader, bool has_gradients, bool is_in_training_mode,
                       bool shuffles) const;

  void begin_iteration(std::int64_t iteration, std::int64_t loader, bool trains);
  void add(Batch batch, std::vector<Tensor> tensors);
  // Returns whether it has been trained on.
  bool end_iteration(std::int64_t iteration, bool is_exhausted);
  // Those that an answer may still name.
  std::vector<std::int64_t> iterations() const;

  // Returns nothing for another pass over the same batch. With `only_if_seen`, that is any pass whose
  // arguments have no tensor of a later batch.
  std::optional<Beginning> begin_batch(const std::set<const void*>& arguments, bool only_if_seen);
  // Returns the batch's iteration. Throws if its loader was wrongly taken for one of evaluation.
  std::optional<std::int64_t> before_backward();
  bool has_iteration_ended() const;

 private:
  struct Iteration {
    std::int64_t loader;
    bool trains;
    bool has_trained = false;
    bool has_ended = false;
  };

  struct Drawn {
    Batch batch;
    std::vector<Tensor> tensors;
  };

  std::deque<Drawn>::iterator find(const std::set<const void*>& arguments, bool only_if_seen);

  const bool has_global_batch_;
  mutable std::mutex mutex_;
  std::map<std::int64_t, Iteration> iterations_;
  std::deque<Drawn> untrained_;
  std::optional<std::int64_t> current_;  // the iteration of the batch that is under way
  std::set<std::int64_t> trained_loaders_;
  bool has_trained_ = false;
};

}  // namespace cgx::strategy
