#include "strategy/rescue/writers.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "base/deadline.h"
#include "ops/control/interrupts.h"
#include "strategy/rescue/files.h"

namespace cgx::strategy {
namespace {

constexpr Duration kTimeBetweenLooks(50);
constexpr std::chrono::seconds kTimeWithoutProgress(15);  // after which a writer is taken to be frozen

struct LabelOfJob {
  std::string job;
  RescueLabel label;

  auto fields() { return std::tie(job, label.rank, label.step, label.mark, label.is_last); }
};

}  // namespace

Writers::Writers(std::shared_ptr<Team> team, std::filesystem::path rescue, std::filesystem::path partials)
    : team_(std::move(team)), rescue_(std::move(rescue)), partials_(std::move(partials)) {}

std::string Writers::claim(const std::string& job) {
  claim_.emplace(team_, rescue_.parent_path(), job);
  if (held().lower_ranks().empty()) std::ranges::for_each(partials(), clear_away);
  check();
  return held().job();
}

void Writers::release() {
  if (claim_) claim_->release();
}

void Writers::remove() {
  release();
  std::ranges::for_each(partials(), clear_away);
  clear_away(rescue_);
  clear_away(label_file());
}

void Writers::wait_for(const std::vector<int>& ranks, double extra_seconds,
                       const std::function<bool()>& is_done) const {
  const auto measure = [&] {
    std::multiset<std::uintmax_t> sizes;
    std::error_code ignored;
    for (const std::filesystem::path& each : partials()) sizes.insert(file_size(each, ignored));
    return sizes;
  };
  const double seconds = seconds_to_leave(ranks, team_->lost_ranks()) + extra_seconds;
  Deadline deadline(Duration(std::llround(1000 * seconds)));
  const unsigned interrupts = control::interrupt_count();
  for (auto sizes = measure(); !deadline.has_passed() && !is_done();) {
    if (control::interrupt_count() != interrupts) return;
    std::this_thread::sleep_for(kTimeBetweenLooks);
    const auto earlier = std::exchange(sizes, measure());
    if (sizes != earlier && !sizes.empty()) deadline = Deadline(kTimeWithoutProgress);
  }
}

std::vector<std::filesystem::path> Writers::partials() const {
  std::vector<std::filesystem::path> found;
  for (const std::string& name : names_in(partials_.parent_path())) {
    if (fnmatch(partials_.filename().c_str(), name.c_str(), 0) == 0)
      found.push_back(partials_.parent_path() / name);
  }
  return found;
}

bool FileWriters::await_turn(std::int64_t step, std::int64_t mark) const {
  wait_for(held().lower_ranks(), 0, [&] { return !is_wanted(step, mark, true); });
  return is_wanted(step, mark, true);
}

bool FileWriters::is_wanted(std::int64_t step, std::int64_t mark, bool is_last) const {
  return should_replace(label(), {held().rank(), step, mark, is_last});
}

void FileWriters::note_written(std::int64_t step, std::int64_t mark, bool is_last) const {
  write_text(label_file(), to_record(LabelOfJob{held().job(), {held().rank(), step, mark, is_last}}));
}

void FileWriters::await_others() const {
  if (team().size() == 1) return;
  std::vector<int> ranks = held().lower_ranks();
  ranks.push_back(held().rank());  // the next rank leaves time to this one too
  wait_for(ranks, 1, [&] { return label().value_or(RescueLabel()).is_last; });
}

// One that is missing or torn only makes another rank write the rescue again.
std::optional<RescueLabel> FileWriters::label() const {
  try {
    const auto read = from_record<LabelOfJob>(text_of(label_file()));
    return read.job == held().job() ? std::optional(read.label) : std::nullopt;
  } catch (const MalformedRecord&) {
    return std::nullopt;
  }
}

ShardWriters::ShardWriters(std::shared_ptr<Team> team, const std::filesystem::path& rescue,
                           std::vector<std::vector<int>> twins, std::int64_t tensor_parallel_size)
    : Writers(std::move(team), rescue, rescue / ".partial*"),
      twins_(std::move(twins)),
      tensor_parallel_size_(tensor_parallel_size) {}

void ShardWriters::check() const {
  const auto is_here = [&](const std::vector<int>& ranks) {
    return std::ranges::find_first_of(ranks, held().ranks()) != ranks.end();
  };
  held().refuse_on_all(std::ranges::all_of(twins_, is_here)
                           ? ""
                           : "the ranks of a replica do not all see it. Put it on a disk that they share");
  const auto is_foreign = [](const std::string& name) {
    return !name.starts_with('.') && sharded_rescues({name}).empty();
  };
  std::error_code ignored;
  const bool is_another =
      is_regular_file(rescue(), ignored) || std::ranges::any_of(names_in(rescue()), is_foreign);
  held().refuse_on_all(is_another ? concat("its ", rescue().filename().string(),
                                           " is not a sharded fit's rescue. Move it, or pass it as ckpt_path")
                                  : "");
}

bool ShardWriters::await_turn(std::int64_t step, std::int64_t mark) const {
  const std::string own = file_for(step, mark);
  wait_for(lower_twins(), 0, [&] { return is_there(own); });
  return !is_there(own);
}

std::string ShardWriters::file_for(std::int64_t step, std::int64_t mark) const {
  return rescue() / concat(name_for(step, mark), ".", shard());
}

void ShardWriters::note_written(std::int64_t /*step*/, std::int64_t /*mark*/, bool /*is_last*/) const {
  for (const std::string& name : outdated_files(names_in(rescue()), held().job()))
    clear_away(rescue() / name);
}

void ShardWriters::await_rest(std::int64_t step, std::int64_t mark) const {
  wait_for(held().ranks(), 1, [&] { return whole_rescues().contains(name_for(step, mark)); });
}

void ShardWriters::await_others() const {
  const std::set<std::string> earlier = whole_rescues();
  wait_for(held().ranks(), 1, [&] { return !std::ranges::includes(earlier, whole_rescues()); });
}

std::size_t ShardWriters::shard() const {
  const auto has_it = [&](const std::vector<int>& ranks) {
    return std::ranges::count(ranks, held().rank()) > 0;
  };
  return std::ranges::find_if(twins_, has_it) - twins_.begin();
}

std::vector<int> ShardWriters::lower_twins() const {
  std::vector<int> ranks = held().lower_ranks();
  std::erase_if(ranks, [&](int rank) { return std::ranges::count(twins_.at(shard()), rank) == 0; });
  return ranks;
}

std::string ShardWriters::name_for(std::int64_t step, std::int64_t mark) const {
  return concat(step, "-", start(), "-", mark, "-", held().job(), "-",
                std::ssize(twins_) / tensor_parallel_size_, "x", tensor_parallel_size_);
}

std::set<std::string> ShardWriters::whole_rescues() const {
  std::set<std::string> names;
  for (const ShardedRescue& each : sharded_rescues(names_in(rescue()))) {
    if (each.is_whole()) names.insert(each.name);
  }
  return names;
}

}  // namespace cgx::strategy
