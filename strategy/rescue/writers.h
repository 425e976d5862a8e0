#pragma once

#include <functional>

#include "strategy/rescue/claim.h"
#include "strategy/rescue/rescue.h"

namespace cgx::strategy {

// Decides which rank writes a rescue, and when. The caller writes, beside the file and then renaming it.
//
// While all ranks are well, the lowest one in each directory writes. After a fault they cannot ask each
// other, so each leaves some time to the lower ones, and watches the directory. Launchers end the whole job
// once one process exits, so the others wait for the writer too.
//
// `file_for`, `is_wanted` and `note_written` are safe on a thread that writes in the background.
class Writers {
 public:
  // `partials` is the pattern of the files that are being written; only its last part has wildcards.
  Writers(std::shared_ptr<Team> team, std::filesystem::path rescue, std::filesystem::path partials);
  virtual ~Writers() = default;

  // See Claim. Returns the job's name.
  std::string claim(const std::string& job);
  void release();
  // Takes the number of the start that has written the rescue which this one has found, or 0.
  void follow_start(std::int64_t start) { start_ = start + 1; }
  // For a fit that has finished.
  void remove();

  // While all ranks are well. `is_busy` says that the rescue before is still being written.
  virtual bool may_write(bool is_busy) const = 0;
  // After a fault. Returns whether the rescue is still for this rank to write.
  virtual bool await_turn(std::int64_t step, std::int64_t mark) const = 0;

  virtual std::string file_for(std::int64_t step, std::int64_t mark) const = 0;
  // Whether it should take its place, now that it has been written. A better one may have come meanwhile.
  virtual bool is_wanted(std::int64_t step, std::int64_t mark, bool is_last) const = 0;
  virtual void note_written(std::int64_t step, std::int64_t mark, bool is_last) const = 0;

  // These come last after a fault. The second is for a rank that has nothing to write.
  virtual void await_rest(std::int64_t step, std::int64_t mark) const = 0;
  virtual void await_others() const = 0;

 protected:
  // A collective, which may refuse the directory.
  virtual void check() const {}

  std::int64_t start() const { return start_; }
  const Team& team() const { return *team_; }
  const Claim& held() const { return claim_.value(); }
  const std::filesystem::path& rescue() const { return rescue_; }
  std::filesystem::path label_file() const { return rescue_.parent_path() / ".label"; }

  // Leaves time to those of `ranks` that live, and longer while a file is seen to grow.
  void wait_for(const std::vector<int>& ranks, double extra_seconds,
                const std::function<bool()>& is_done) const;

 private:
  std::vector<std::filesystem::path> partials() const;

  const std::shared_ptr<Team> team_;
  const std::filesystem::path rescue_;
  const std::filesystem::path partials_;
  std::optional<Claim> claim_;
  std::int64_t start_ = 1;
};

// The rescue is one file, and `.label` beside it says whose it is.
class FileWriters final : public Writers {
 public:
  using Writers::Writers;

  bool may_write(bool is_busy) const override { return !is_busy && held().lower_ranks().empty(); }
  bool await_turn(std::int64_t step, std::int64_t mark) const override;
  std::string file_for(std::int64_t /*step*/, std::int64_t /*mark*/) const override { return rescue(); }
  bool is_wanted(std::int64_t step, std::int64_t mark, bool is_last) const override;
  void note_written(std::int64_t step, std::int64_t mark, bool is_last) const override;
  void await_rest(std::int64_t /*step*/, std::int64_t /*mark*/) const override {}
  void await_others() const override;

 private:
  // That of the file, if this job has written it.
  std::optional<RescueLabel> label() const;
};

// The rescue is a directory of shards; see ShardedRescue. Each rescue_dir holds whole rescues by itself.
class ShardWriters final : public Writers {
 public:
  // `twins` has, for each shard, the ranks that hold it.
  ShardWriters(std::shared_ptr<Team> team, const std::filesystem::path& rescue,
               std::vector<std::vector<int>> twins, std::int64_t tensor_parallel_size);

  // To leave a rescue out for being busy would waste the other shards' files.
  bool may_write(bool /*is_busy*/) const override { return lower_twins().empty(); }
  bool await_turn(std::int64_t step, std::int64_t mark) const override;
  std::string file_for(std::int64_t step, std::int64_t mark) const override;
  bool is_wanted(std::int64_t /*step*/, std::int64_t /*mark*/, bool /*is_last*/) const override {
    return true;
  }
  void note_written(std::int64_t step, std::int64_t mark, bool is_last) const override;
  void await_rest(std::int64_t step, std::int64_t mark) const override;
  void await_others() const override;

 private:
  void check() const override;
  std::size_t shard() const;
  std::vector<int> lower_twins() const;
  std::string name_for(std::int64_t step, std::int64_t mark) const;
  std::set<std::string> whole_rescues() const;

  const std::vector<std::vector<int>> twins_;
  const std::int64_t tensor_parallel_size_;
};

}  // namespace cgx::strategy
