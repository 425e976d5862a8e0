#pragma once

// Where a resumed fit goes on. A checkpoint can be made in any hook, and Lightning's counters then stand
// between two states. This turns them into a whole number of batches, and what is still owed after the last.

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

namespace cgx::strategy {

// Lightning counts each epoch and each batch up in these four stages.
struct Counts {
  std::int64_t ready = 0;
  std::int64_t started = 0;
  std::int64_t processed = 0;
  std::int64_t completed = 0;
};

struct SavedProgress {
  Counts epochs;
  Counts batches;  // of the epoch
  bool is_last_batch = false;
  std::int64_t accumulation = 1;
};

// The first thing that the unbroken fit did after a checkpoint, unless that was to draw a batch or to end the
// epoch. Checkpoints hold these numbers. Lightning's counters show the first three.
enum class Debt : std::uint8_t {
  kNothing,
  kEndOfBatch,
  kSchedulersOfEpoch,
  kHooksOfBatch,
  kModulesHookOfBatch,  // which follows those of the callbacks, and so a ModelCheckpoint's
  kValidation,
  kEndOfValidation,
};

struct Resumption {
  std::int64_t epoch = 0;
  bool is_within = false;  // the epoch has begun
  std::int64_t batches = 0;
  bool is_last_batch = false;
  Debt debt = Debt::kNothing;

  auto fields() { return std::tie(epoch, is_within, batches, is_last_batch, debt); }
};

Resumption find_resumption(const SavedProgress& saved);

// Lightning has just stepped the schedulers of an epoch or of a step. Returns whether they were the last to
// move for a batch whose last hooks come next. Those for a plateau move after the hooks.
bool ends_moves_of_batch(const Counts& batches, bool is_last_batch, double length, bool are_of_epoch);

// Hosts need not share a disk. Returns the rank that must send a checkpoint to the others, if any must. Only
// in a fit may a rank that lacks the file lack its path too; in an evaluation, each may mean its own weights.
std::optional<int> sender_of_checkpoint(const std::vector<int>& with_path, const std::vector<int>& readers,
                                        int ranks, bool is_fit);

// On another number of ranks an epoch may have another length. Returns the whole step at the same part of it.
std::int64_t batch_to_resume_at(std::int64_t batch, std::int64_t saved_length, std::int64_t length,
                                std::int64_t accumulation);

// What Lightning has left out of an epoch whose loaders have run out after `batches`, where they said
// `length`. It steps the epoch's schedulers in a batch that it knows to be the last, and validates after
// batch `length`.
struct EarlyEnd {
  bool steps_schedulers = false;
  bool owes_validation = false;

  auto fields() { return std::tie(steps_schedulers, owes_validation); }
};
EarlyEnd end_epoch_early(std::int64_t batches, double length, bool was_last_batch);

}  // namespace cgx::strategy
