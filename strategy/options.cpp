#include "strategy/options.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "base/text.h"

namespace cgx::strategy {
namespace {

constexpr double kLargestCount = 1LL << 53;

struct Option {
  std::string_view name;
  std::string_view type;
  bool takes_none = false;
  double least = -kLargestCount;
  double below = kLargestCount;
  std::string_view range{};  // in words, if it is not a count's
  double off = 0;            // the number with which it does nothing
};

constexpr double kAboveZero = std::numeric_limits<double>::min();

// An entry of `layers` goes by the row "layers[]". "auto" is left out of the arguments that take it.
constexpr std::array kOptions = {
    Option{"bits", "int", true},
    Option{"codec", "str"},
    Option{"block_size", "int", true},
    Option{"layer_min_size", "int"},
    Option{"layers", "Mapping", true},
    Option{"a key of layers", "str"},
    Option{"layers[]", "int"},
    Option{"transport", "str"},
    Option{"global_batch_size", "int", true, 1},
    Option{"balance", "bool"},
    Option{"exact_evaluation", "bool"},
    Option{"min_ranks", "int", true, 1},
    Option{"rescue_dir", "str", true},
    Option{"rescue_every", "float", true, kAboveZero, kLargestCount, "None or a number of seconds above 0"},
    Option{.name = "sync_every", .type = "int", .least = 1, .off = 1},
    Option{"sync_warmup", "int", false, 0},
    Option{"outer_lr", "float", true, kAboveZero, kLargestCount, "a number above 0"},
    Option{"outer_momentum", "float", true, 0, 1, "a number from 0 to below 1"},
    Option{"outer_on_cpu", "bool"},
    Option{"shard_size", "int", true, 1},
    Option{"tensor_parallel_size", "int", false, 1},
    Option{"save_distributed_checkpoint", "bool"},
};

struct Conflict {
  std::string_view one;
  std::string_view other;
  std::string_view reason;
};

constexpr std::string_view kAuto = "bits=\"auto\"";
constexpr std::string_view kSharded = "a sharded model";
constexpr std::string_view kNeedsAllRanks = "which needs all ranks in every step";
constexpr std::string_view kEndsWithRank = "as that ends with the first rank that is lost";
constexpr std::string_view kHasNoLoop = "which does not know where a step begins. It needs the Trainer";

constexpr std::array kConflicts = {
    Conflict{"sync_every", kAuto, kNeedsAllRanks},
    Conflict{"sync_every", "balance", kNeedsAllRanks},
    Conflict{"sync_every", "process_group", kNeedsAllRanks},
    Conflict{"sync_every", "device_mesh", kNeedsAllRanks},
    Conflict{"sync_every", "SyncBatchNorm", kNeedsAllRanks},
    Conflict{"sync_every", "ZeroRedundancyOptimizer", kNeedsAllRanks},
    Conflict{"sync_every", "join()", kNeedsAllRanks},
    Conflict{"rescue_dir", "Fabric", kHasNoLoop},
    Conflict{"rescue_dir", "ZeroRedundancyOptimizer", "as a lost rank takes its part of that state along"},
    Conflict{"min_ranks", "Fabric", kHasNoLoop},
    Conflict{"min_ranks", "ZeroRedundancyOptimizer", "as a lost rank takes its part of that state along"},
    Conflict{"min_ranks", "process_group", kEndsWithRank},
    Conflict{"min_ranks", "device_mesh", kEndsWithRank},
    Conflict{"min_ranks", "transport='mpi'", "as MPI cannot go on without a rank"},
    Conflict{"min_ranks", "process_group_backend", "as only a cgx group tells a lost rank from an error"},
    Conflict{"min_ranks", "dataloader_iter", "as a step that draws its own batches cannot be repeated"},
    Conflict{"global_batch_size", "dataloader_iter",
             "as a step that draws its own batches cannot be weighed"},
    Conflict{"exact_evaluation", kSharded, "whose ranks must all run each batch to gather its weights"},
    Conflict{"min_ranks", kSharded, "as a lost rank takes its shards along; rescue_dir covers that loss"},
    Conflict{"sync_every", "a single replica", "as it has no other to train apart from; lower shard_size"},
    Conflict{"sync_every", "a replica on several hosts", "which gathers weights between them in every step"},
    Conflict{"WeightAveraging", kSharded, "as it copies whole weights; keep the average in the module"},
    Conflict{"parallelize_fn", "the Trainer", "where the model shards itself in configure_model"},
};

void check_value(const Argument& argument, const Option& option) {
  const auto& [name, type, text, number] = argument;
  if (type == "None" && option.takes_none) return;
  if (type != option.type && !(type == "int" && option.type == "float")) {
    const std::string types = concat(option.type, option.takes_none ? " or None" : "");
    throw WrongType(concat(name, " must be ", option.range.empty() ? types : option.range, ", got ", text));
  }
  if (number >= option.least && number < option.below) return;
  std::string range(option.range);
  if (range.empty())
    range =
        number < 0 || number < option.least ? concat("at least ", std::max(0.0, option.least)) : "smaller";
  throw std::invalid_argument(concat(name, " must be ", range, ", got ", text));
}

}  // namespace

void check_options(const std::vector<Argument>& arguments, const std::vector<std::string>& facts) {
  std::map<std::string, std::string, std::less<>> used;  // as each is shown
  for (const std::string& fact : facts) used[fact] = fact;
  for (const Argument& argument : arguments) {
    const auto& [name, type, text, number] = argument;
    const auto* const option =
        std::ranges::find(kOptions, name.starts_with("layers[") ? "layers[]" : name, &Option::name);
    if (option == kOptions.end()) throw WrongType("got an unexpected keyword argument '" + name + "'");
    check_value(argument, *option);
    if (type == "str" || (type != "None" && number != option->off))
      used[name] = type == "int" ? concat(name, '=', text) : name;
    if (name == "transport") used[concat(name, '=', text)] = concat(name, '=', text);
    if (name == "rescue_dir" && type == "str" &&
        (trim(text.substr(1, text.size() - 2)).empty() || text.find("://") != std::string::npos)) {
      throw std::invalid_argument("rescue_dir must be a directory on a mounted file system, got " + text);
    }
  }
  for (const auto& [one, other, reason] : kConflicts) {
    if (!used.contains(one) || !used.contains(other)) continue;
    throw std::invalid_argument(concat(used.find(one)->second, " cannot be used with ",
                                       used.find(other)->second, ", ", reason, ". Remove one of them"));
  }
  if (used.contains("balance") && !used.contains("global_batch_size"))
    throw std::invalid_argument("balance=True divides a global batch among the ranks. Add global_batch_size");
}

}  // namespace cgx::strategy
