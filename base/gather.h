#pragma once

#include <string>
#include <vector>

#include "base/store.h"

namespace cgx {

// Gives the ranks keys that no earlier attempt has used. A store can outlive processes, as torchrun's does
// across restarts, and a process that is killed cannot clear up after itself.
//
// Rank 0 opens a round under a random name. Every other rank draws a numbered ticket, and believes the name
// only if rank 0 has published it together with a count that includes that ticket. A rank 0 that had died or
// given up before then cannot have done so.
class Round {
 public:
  Round(Store& store, int rank);

  // Returns the prefix of the round's keys, or nothing while this rank is not admitted. Rank 0 admits the
  // others by calling this, so it must go on doing so for as long as it expects any.
  std::string poll();

 private:
  Store& store_;
  std::string name_;         // on rank 0
  std::int64_t ticket_ = 0;  // on the others
};

// An all-gather through the store, in a round of its own. No call waits for another rank.
class Gather {
 public:
  Gather(Store& store, int rank, int size, std::string entry)
      : store_(store), round_(store, rank), rank_(rank), size_(size), entry_(std::move(entry)) {}

  // Returns every rank's entry, or nothing while one is absent.
  std::vector<std::string> poll();

  // Until rank 0 has come, nothing is known of the others.
  bool is_absent(int rank) const;

  // For a rank that gives up. It may come again, and the others wait for that.
  void withdraw() const;

  // Removes this rank's entry, once every rank is known to have read it.
  void finish() const { store_.erase(key_of(rank_)); }

 private:
  std::string key_of(int rank) const { return prefix_ + std::to_string(rank); }

  Store& store_;
  Round round_;
  const int rank_;
  const int size_;
  const std::string entry_;
  std::string prefix_;
};

}  // namespace cgx
