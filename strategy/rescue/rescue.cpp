#include "strategy/rescue/rescue.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <stdexcept>
#include <tuple>

#include "base/text.h"

namespace cgx::strategy {
namespace {

constexpr std::size_t kMostDifferences = 5;

// As a program's `devices` does, or a learning rate or a batch size that it derives from them.
bool follows_ranks(const std::string& saved, const std::string& own, double growth) {
  char* saved_end = nullptr;
  char* own_end = nullptr;
  const double ratio = std::strtod(own.c_str(), &own_end) / std::strtod(saved.c_str(), &saved_end);
  const auto is_power = [&](double power) { return std::abs(ratio / std::pow(growth, power) - 1) < 1e-6; };
  return growth != 1 && *saved_end == 0 && *own_end == 0 &&
         std::ranges::any_of(std::array{1.0, 0.5, -1.0}, is_power);
}

void check_version(const std::string& path, std::int64_t version, std::int64_t newest) {
  if (version <= newest) return;
  throw std::invalid_argument(concat("cgx: the rescue ", path, " has version ", version,
                                     ", and this lightning-cgx reads up to ", newest, ". Upgrade it"));
}

// With the one shard that the file holds.
std::optional<ShardedRescue> rescue_of(const std::string& file) {
  const std::vector<std::string> parts = split(file, "-x.");
  if (parts.size() != 7) return std::nullopt;
  const auto number = [&](int part) { return to_integer(parts[part]).value_or(-1); };
  const ShardedRescue rescue{file.substr(0, file.rfind('.')),
                             number(0),
                             number(1),
                             number(2),
                             parts[3],
                             number(4),
                             number(5),
                             {number(6)}};
  const bool is_in_range =
      std::min({rescue.step, rescue.start, rescue.mark, number(4), number(5), number(6)}) >= 0 &&
      std::max(number(4), number(5)) <= std::numeric_limits<int>::max() && number(6) < number(4) * number(5);
  return is_in_range ? std::optional(rescue) : std::nullopt;
}

}  // namespace

void check_rescue(const std::string& path, std::int64_t version, const RunTraits& saved,
                  const RunTraits& own) {
  if (version <= 0) {
    throw std::invalid_argument(
        concat("cgx: ", path,
               " is not a rescue, as it has no entry of ours. Move it, or choose another rescue_dir"));
  }
  check_version(path, version, kRescueVersion);
  std::map<std::string, std::pair<std::string, std::string>> both;
  for (const auto& [name, value] : saved.traits) both[name].first = value;
  for (const auto& [name, value] : own.traits) {
    if (version == kRescueVersion || both.contains(name)) both[name].second = value;  // version 1 has fewer
  }
  const double growth = static_cast<double>(own.ranks) / static_cast<double>(saved.ranks);
  const auto show = [](const std::string& value) { return value.empty() ? "absent" : printable(value); };
  std::vector<std::string> differences;
  for (const auto& [name, values] : both) {
    const auto& [there, here] = values;
    if (there == here || (version == 1 && there.empty()) || follows_ranks(there, here, growth)) continue;
    differences.push_back(concat(printable(name), " is ", show(there), " there and ", show(here), " here"));
  }
  if (differences.empty()) return;
  throw std::invalid_argument(concat(
      "cgx: the rescue ", path, " is of another model or run: ", join(differences, "; ", kMostDifferences),
      ". Give each run a rescue_dir of its own, or delete the file to start afresh. To go on from it "
      "all the same, move it and pass it as ckpt_path"));
}

FurthestRescue furthest_rescue(const std::vector<std::vector<std::int64_t>>& orders,
                               const std::vector<std::string>& damages) {
  const auto furthest = std::ranges::max_element(orders);
  const auto damage = std::ranges::find_if_not(damages, &std::string::empty);
  FurthestRescue found;
  if (damage != damages.end()) {
    if (furthest->empty())
      throw std::invalid_argument(concat("cgx: ", *damage, ". Delete it to start afresh"));
    found.warning = concat("cgx: ", *damage, ", so another rank's is taken");
  }
  if (*std::ranges::min_element(orders) != *furthest)
    found.source = static_cast<int>(furthest - orders.begin());
  return found;
}

bool should_replace(const std::optional<RescueLabel>& held, const RescueLabel& own) {
  if (!held) return true;
  if (held->rank > own.rank) return own.step + 1 >= held->step;
  return held->mark < own.mark && !(held->is_last && held->step + 1 >= own.step);
}

double seconds_to_leave(const std::vector<int>& lower_ranks, const std::vector<int>& lost_ranks) {
  constexpr double kSecondsForEach = 2;
  constexpr std::ptrdiff_t kMostRanks = 5;  // the launcher's grace must not run out
  const auto lives = [&](int rank) { return std::ranges::count(lost_ranks, rank) == 0; };
  return kSecondsForEach *
         static_cast<double>(std::min(std::ranges::count_if(lower_ranks, lives), kMostRanks));
}

std::string warning_about_launcher(const std::string& launcher, std::optional<double> rescue_every) {
  constexpr std::array kHasty = {"openmpi", "mvapich", "hydra", "pals", "ray"};
  if (std::ranges::count(kHasty, launcher) == 0) return "";
  return concat(
      "cgx: this launcher (", launcher,
      ") kills the other ranks within seconds of losing one, which may leave no time for a rescue. ",
      rescue_every ? concat("The fit then goes on from the one that is written every ", *rescue_every,
                            " s; see rescue_every")
                   : "Set rescue_every",
      launcher == "openmpi" ? ". Open MPI 4 waits longer with --mca odls_base_sigkill_timeout 30" : "");
}

std::vector<ShardedRescue> sharded_rescues(const std::vector<std::string>& files) {
  std::vector<ShardedRescue> rescues;
  for (const std::string& file : files) {
    const std::optional<ShardedRescue> own = rescue_of(file);
    if (!own) continue;
    const auto found = std::ranges::find(rescues, own->name, &ShardedRescue::name);
    if (found == rescues.end()) {
      rescues.push_back(*own);
    } else {
      found->shards.insert(*own->shards.begin());
    }
  }
  std::ranges::sort(rescues, std::greater(), [](const ShardedRescue& each) {
    return std::tie(each.step, each.start, each.mark, each.name);
  });
  return rescues;
}

std::vector<std::string> outdated_files(const std::vector<std::string>& files, const std::string& job) {
  const std::vector<ShardedRescue> rescues = sharded_rescues(files);
  const auto kept = std::ranges::find_if(
      rescues, [&](const ShardedRescue& each) { return each.job == job && each.is_whole(); });
  std::vector<std::string> outdated;
  if (kept == rescues.end()) return outdated;
  std::ranges::copy_if(files, std::back_inserter(outdated), [&](const std::string& file) {
    const std::optional<ShardedRescue> own = rescue_of(file);
    return own && (own->job != job || own->mark < kept->mark);
  });
  return outdated;
}

void check_layout(const std::string& path, const ShardedRescue& rescue, std::int64_t shard_size,
                  std::int64_t tensor_parallel_size) {
  if (rescue.shard_size == shard_size && rescue.tensor_parallel_size == tensor_parallel_size) return;
  throw std::invalid_argument(
      concat("cgx: the rescue ", path, " holds the shards of shard_size=", rescue.shard_size,
             " and tensor_parallel_size=", rescue.tensor_parallel_size, ", and this fit has ", shard_size,
             " and ", tensor_parallel_size,
             ". Start it with those, on any number of replicas, or delete the rescue to start afresh"));
}

void check_shards_version(const std::string& path, std::int64_t version) {
  check_version(path, version, kShardsVersion);
}

}  // namespace cgx::strategy
