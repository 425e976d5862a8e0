#include "strategy/data/progress.h"

#include <cmath>

namespace cgx::strategy {

Resumption find_resumption(const SavedProgress& saved) {
  const auto& [epochs, batches, was_last, accumulation] = saved;
  const std::int64_t done = batches.processed;
  const bool is_last = was_last && batches.ready == done;
  const bool has_ended = epochs.processed >= epochs.started;
  // max_steps and should_stop end an epoch early, and a longer fit goes on within it.
  const bool was_cut_short = has_ended && done > 0 && !is_last;
  if (has_ended && !was_cut_short) {
    const bool is_in_last_hooks = epochs.completed < epochs.processed;
    return {epochs.processed, false, done, is_last,
            is_in_last_hooks ? Debt::kSchedulersOfEpoch : Debt::kNothing};
  }
  const std::int64_t epoch = epochs.processed - (was_cut_short ? 1 : 0);
  // The accumulated gradients are lost, so their batches come again.
  if (!is_last && done % accumulation != 0) return {epoch, true, done - done % accumulation};
  return {epoch, true, done, is_last,
          !has_ended && batches.completed < done ? Debt::kEndOfBatch : Debt::kNothing};
}

bool ends_moves_of_batch(const Counts& batches, bool is_last_batch, double length, bool are_of_epoch) {
  const bool is_last = is_last_batch || static_cast<double>(batches.ready) == length;
  return batches.completed < batches.processed && is_last == are_of_epoch;
}

std::optional<int> sender_of_checkpoint(const std::vector<int>& with_path, const std::vector<int>& readers,
                                        int ranks, bool is_fit) {
  if (readers.empty() || std::ssize(readers) == ranks) return std::nullopt;
  return is_fit || std::ssize(with_path) == ranks ? std::optional(readers[0]) : std::nullopt;
}

std::int64_t batch_to_resume_at(std::int64_t batch, std::int64_t saved_length, std::int64_t length,
                                std::int64_t accumulation) {
  return batch == saved_length ? length : batch * length / saved_length / accumulation * accumulation;
}

EarlyEnd end_epoch_early(std::int64_t batches, double length, bool was_last_batch) {
  if (batches == 0 || static_cast<double>(batches) >= length) return {};
  // Without a length, Lightning validates after the last batch.
  return {!was_last_batch, !was_last_batch || std::isfinite(length)};
}

}  // namespace cgx::strategy
