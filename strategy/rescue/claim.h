#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "strategy/step/team.h"

namespace cgx::strategy {

// A job's hold on its rescue_dir. Hosts may share the directory or not, and need no locks or clocks: each
// rank leaves a card in it to see who else does, and the lowest of those keeps changing the file `.owner`.
// It does so on a thread that needs no GIL, so a job that is merely busy keeps its directory.
class Claim {
 public:
  static constexpr std::chrono::milliseconds kTimeBetweenSigns{500};

  // `job` is its name in an earlier generation, or empty. This is a collective. It throws
  // std::invalid_argument on all ranks if one cannot write there, or a live job has the directory.
  Claim(std::shared_ptr<Team> team, std::filesystem::path directory, const std::string& job,
        std::chrono::milliseconds time_between_signs = kTimeBetweenSigns);

  int rank() const { return rank_; }
  const std::string& job() const { return job_; }
  // Those that share this rank's directory, in order.
  const std::vector<int>& ranks() const { return ranks_; }
  std::vector<int> lower_ranks() const;

  // A collective, which throws as above if any rank gives a reason.
  void refuse_on_all(const std::string& reason) const;

  // Without this, as after a kill, the next job must first see that the signs of life have stopped.
  void release();

 private:
  struct Beacon;

  void find_ranks();
  bool is_owner_alive() const;
  void show_life();

  const std::shared_ptr<Team> team_;
  const int rank_;
  const std::filesystem::path directory_;
  const std::filesystem::path owner_;
  const std::chrono::milliseconds time_between_signs_;
  std::string job_;
  std::vector<int> ranks_;
  std::shared_ptr<Beacon> beacon_;
};

}  // namespace cgx::strategy
