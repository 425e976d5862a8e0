#pragma once

#include <torch/custom_class.h>

#include <deque>
#include <map>
#include <optional>
#include <vector>

namespace cgx::strategy {

// Cuts an epoch into global batches, and each of those into one share for each rank. The order of the samples
// depends on the seed and the epoch alone, so any number of ranks and any shares make the same batches.
class Shares final : public torch::CustomClassHolder {
 public:
  // Without a `seed` the samples stay in their order.
  Shares(std::int64_t rank, std::int64_t ranks, std::int64_t samples, std::int64_t batch_size, bool drop_last,
         std::optional<std::int64_t> seed);

  std::int64_t batches() const;
  void begin_epoch(std::int64_t epoch);
  // This rank's number of samples, which may be 0.
  std::int64_t share(std::int64_t batch) const;
  // Their indices. For an empty share it is the batch's first few, to make a stand-in of.
  std::vector<std::int64_t> draw(std::int64_t batch);

  // Moves shares toward the ranks' speeds, from a batch on that no rank has drawn yet. `paces` are their
  // seconds a sample, or 0, and must be the same on all ranks.
  void balance(std::int64_t from_batch, const std::vector<double>& paces);

 private:
  using Split = std::vector<std::int64_t>;  // by rank

  std::int64_t size_of(std::int64_t batch) const;
  Split split_of(std::int64_t batch) const;

  const std::int64_t rank_;
  const std::int64_t samples_;
  const std::int64_t batch_size_;
  const bool drop_last_;
  const std::optional<std::int64_t> seed_;
  at::Tensor order_;
  std::int64_t drawn_ = 0;                 // batches of this epoch
  std::map<std::int64_t, Split> splits_;   // of a whole batch, by the first batch that it is for
  std::vector<std::deque<double>> paces_;  // each rank's latest
};

}  // namespace cgx::strategy
