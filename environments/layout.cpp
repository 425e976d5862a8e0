#include "environments/layout.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <numeric>
#include <set>

#include "environments/host_list.h"

namespace cgx::environments {
namespace {

constexpr std::size_t kMaxListed = 8;
constexpr const char* kSlurmRecipe = "Under Slurm, make --ntasks-per-node and --gpus-per-node equal.";

using Reports = std::vector<const Report*>;

// As in "ranks 0-3 on node1, node2".
std::string describe_processes(const Reports& group) {
  std::set<int> ranks;
  std::vector<std::string> hosts;
  for (const Report* report : group) {
    ranks.insert(report->rank);
    hosts.push_back(report->host);
  }
  return concat(describe_ranks({ranks.begin(), ranks.end()}), " on ",
                join(distinct(hosts), ", ", kMaxListed));
}

// As in "2 for rank 0 on node1; 3 for rank 1 on node2", or nothing if all agree.
std::string describe_disagreement(const std::vector<Report>& reports, int Report::*field) {
  std::map<int, Reports> camps;
  for (const Report& report : reports) camps[report.*field].push_back(&report);
  std::vector<std::string> texts;
  texts.reserve(camps.size());
  for (const auto& [value, camp] : camps) texts.push_back(concat(value, " for ", describe_processes(camp)));
  return texts.size() < 2 ? "" : join(texts, "; ", kMaxListed);
}

// Keeps the launcher's local ranks if they number the host's processes, and otherwise counts by rank.
void number_locally(Reports& group, JobLayout& layout) {
  Reports by_claim = group;
  std::ranges::stable_sort(by_claim, {}, &Report::local_rank);
  int expected = 0;
  if (std::ranges::all_of(by_claim, [&](const Report* report) { return report->local_rank == expected++; })) {
    group = by_claim;
  }
  int place = 0;
  for (const Report* report : group) {
    layout.placements[report->rank].local_rank = report->local_rank_is_fixed ? report->local_rank : place;
    ++place;
  }
}

[[noreturn]] void refuse_crowd(const Report& unplaced, const Reports& group) {
  const auto competes = [&](const Report* other) {
    return std::ranges::any_of(other->gpus, [&](const Gpu& theirs) {
      return std::ranges::any_of(unplaced.gpus, [&](const Gpu& ours) { return is_same_gpu(ours, theirs); });
    });
  };
  Reports crowd;
  std::ranges::copy_if(group, std::back_inserter(crowd), competes);
  if (unplaced.gpus.size() == 1) {
    throw Refusal("There are more processes than GPUs: ", describe_processes(crowd),
                  " would use the same GPU (", unplaced.gpus[0].name,
                  "). Give each process its own in CUDA_VISIBLE_DEVICES (a MIG instance by its UUID), or "
                  "start fewer on this host. ",
                  kSlurmRecipe);
  }
  throw Refusal("There are more processes than GPUs: ", describe_processes(crowd), " are ", crowd.size(),
                " processes for ", unplaced.gpus.size(), " GPUs. Start one process per GPU. ", kSlurmRecipe);
}

// Each process takes its first GPU that is still free. Those with the least choice go first.
void hand_out_gpus(Reports group, JobLayout& layout) {
  std::ranges::stable_sort(group, {}, [](const Report* report) { return report->gpus.size(); });
  std::vector<Gpu> taken;
  for (const Report* report : group) {
    if (report->gpus.empty()) continue;
    const auto free = std::ranges::find_if(report->gpus, [&](const Gpu& gpu) {
      return std::ranges::none_of(taken, [&](const Gpu& other) { return is_same_gpu(other, gpu); });
    });
    if (free == report->gpus.end()) refuse_crowd(*report, group);
    taken.push_back(*free);
    layout.placements[report->rank].device = free->index;
  }
}

int count_idle_gpus(const Reports& group, const JobLayout& layout) {
  std::set<std::string_view> idle;
  for (const Report* report : group) idle.insert(report->visible_gpus.begin(), report->visible_gpus.end());
  for (const Report* report : group) {
    const int device = layout.placements[report->rank].device;
    if (device != kNone && device < std::ssize(report->visible_gpus))
      idle.erase(report->visible_gpus[device]);
  }
  return static_cast<int>(idle.size());
}

void check_pair_for_nccl(const Report& one, const Report& other, JobLayout& layout) {
  const auto gpu_of = [&](const Report& report) {
    return *std::ranges::find(report.gpus, layout.placements[report.rank].device, &Gpu::index);
  };
  const auto pair = [&] { return describe_processes({&one, &other}); };
  const bool is_locked_out =
      one.usable_devices != other.usable_devices || are_numbered_apart(gpu_of(one), gpu_of(other));
  if (is_locked_out && layout.locked_out.empty()) layout.locked_out = pair();
  if (!may_be_parts_of_one_gpu(gpu_of(one), gpu_of(other))) return;
  if (!one.nccl_takes_mig || !other.nccl_takes_mig) {
    throw Refusal(
        "The processes of ", pair(),
        " use MIG instances, and NCCL refuses two of one GPU unless it is NCCL 2.31 or newer and "
        "NCCL_MULTI_RANK_GPU_ENABLE is not 0. Use whole GPUs, or one instance a host, or a torch with a "
        "newer NCCL, or set CGX_SHARE_GPU=1 to do without NCCL.");
  }
  if (layout.sharing_by_mig.empty()) layout.sharing_by_mig = pair();
}

void check_pairs_for_nccl(Reports group, JobLayout& layout) {
  std::erase_if(group, [](const Report* report) { return !report->uses_nccl || report->gpus.empty(); });
  for (std::size_t second = 1; second < group.size(); ++second) {
    for (std::size_t first = 0; first < second; ++first)
      check_pair_for_nccl(*group[first], *group[second], layout);
  }
}

void check_one_kind_of_device(const std::vector<Report>& reports) {
  Reports with, without;
  for (const Report& report : reports) (report.gpus.empty() ? without : with).push_back(&report);
  if (with.empty() || without.empty()) return;
  throw Refusal("There is no GPU for ", describe_processes(without), ", while ", describe_processes(with),
                " would use one. Give every process a GPU, or pass accelerator=\"cpu\".");
}

std::string describe_devices(const JobLayout& layout, const std::vector<int>& ranks) {
  std::vector<int> devices;
  devices.reserve(ranks.size());
  for (const int rank : ranks) devices.push_back(layout.placements[rank].device);
  if (devices[0] == kNone) return "CPU";
  if (devices.size() > 1 && std::ranges::min(devices) == std::ranges::max(devices)) {
    return concat("GPU ", devices[0], " of each process");
  }
  return "GPU " + describe_numbers(devices);
}

}  // namespace

bool Report::is_valid() const {
  return rank >= kNone && world_size >= 1 && world_size <= kMaxWorldSize &&
         local_rank >= (local_rank_is_fixed ? 0 : kNone);
}

bool JobLayout::is_valid() const {
  int nodes = 0;
  for (const auto& [node, local_rank, device] : placements) {
    if (node < 0 || node > nodes || local_rank < 0 || device < kNone || device >= kMaxGpus) return false;
    if (node == nodes) ++nodes;
  }
  return nodes > 0 && nodes == std::ssize(hosts) && idle_gpus.size() <= hosts.size() && store_rank >= kNone &&
         store_rank < std::ssize(placements);
}

std::vector<int> JobLayout::ranks_on(int node) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(placements); ++rank) {
    if (placements[rank].node == node) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return placements[rank].local_rank; });
  return ranks;
}

void check_agreement(const std::vector<Report>& reports) {
  for (const Report& report : reports) {
    if (report.problem.empty()) continue;
    throw Refusal(report.rank == kNone ? "A process" : concat("Rank ", report.rank), " on ", report.host,
                  " cannot take part: ", report.problem);
  }
  if (const auto text = describe_disagreement(reports, &Report::format_version); !text.empty()) {
    throw Refusal("The versions of the packed format differ: ", text,
                  ". Install the same version of lightning-cgx on every host.");
  }
  if (const auto text = describe_disagreement(reports, &Report::world_size); !text.empty()) {
    throw Refusal("The world sizes differ: ", text,
                  ". Give every process the same WORLD_SIZE, or the same devices and num_nodes.");
  }
  std::map<int, const Report*> claims;
  for (const Report& report : reports) {
    if (report.rank < 0 || report.rank >= report.world_size) {
      throw Refusal("Rank ", report.rank, " on ", report.host, " is not below the world size ",
                    report.world_size, ".");
    }
    const auto [claim, is_first] = claims.emplace(report.rank, &report);
    if (is_first) continue;
    throw Refusal("Rank ", report.rank, " is claimed twice: by process ", claim->second->pid, " on ",
                  claim->second->host, " and by process ", report.pid, " on ", report.host,
                  ". Give every process its own RANK, and every job its own MASTER_PORT.");
  }
}

JobLayout arrange(std::vector<Report> reports) {
  check_agreement(reports);
  if (reports.empty() || std::ssize(reports) != reports[0].world_size) {
    throw Refusal("The roll call was counted as complete with ", count_of(reports.size(), "process"),
                  ". Something else writes to its store; give this job its own MASTER_PORT.");
  }
  std::ranges::sort(reports, {}, &Report::rank);
  check_one_kind_of_device(reports);

  JobLayout layout;
  layout.placements.resize(reports.size());
  std::map<std::pair<std::string, std::string>, int> nodes;
  std::vector<Reports> groups;
  for (const Report& report : reports) {
    const auto [node, is_new] = nodes.emplace(std::pair(report.host, report.machine), groups.size());
    if (is_new) {
      groups.emplace_back();
      layout.hosts.push_back(report.host);
    }
    groups[node->second].push_back(&report);
    layout.placements[report.rank].node = node->second;
    if (layout.outside_address.empty()) layout.outside_address = report.address;
    if (layout.store_rank == kNone && report.serves_store) layout.store_rank = report.rank;
  }
  for (Reports& group : groups) {
    number_locally(group, layout);
    hand_out_gpus(group, layout);
    layout.idle_gpus.push_back(count_idle_gpus(group, layout));
    check_pairs_for_nccl(group, layout);
  }
  return layout;
}

std::string describe_absent(const std::vector<Report>& reports, int world_size,
                            const std::vector<std::string>& hosts) {
  std::vector<int> absent(world_size);
  std::iota(absent.begin(), absent.end(), 0);
  Reports present;
  std::set<int> ranks;
  std::set<std::string_view> heard_from;
  for (const Report& report : reports) {
    present.push_back(&report);
    ranks.insert(report.rank);
    heard_from.insert(short_name(report.host));
  }
  std::erase_if(absent, [&](int rank) { return ranks.contains(rank); });
  auto text = concat(describe_ranks(absent), " of ", world_size, " (present: ", describe_processes(present));

  auto silent = hosts;
  std::erase_if(silent, [&](const auto& host) { return heard_from.contains(short_name(host)); });
  // A scheduler's names for its nodes need not be their host names.
  const bool names_match = hosts.size() - silent.size() == heard_from.size();
  if (names_match && !silent.empty()) text += "; nobody from " + join(silent, ", ", kMaxListed);
  return text + ")";
}

std::string describe(const JobLayout& layout) {
  constexpr int kMaxRows = 16;
  const int shown = std::min<int>(layout.hosts.size(), kMaxRows);
  std::vector<std::vector<std::string>> rows = {{"node", "host", "ranks", "devices"}};
  for (int node = 0; node < shown; ++node) {
    const auto ranks = layout.ranks_on(node);
    rows.push_back(
        {std::to_string(node), layout.hosts[node], describe_numbers(ranks), describe_devices(layout, ranks)});
  }
  std::vector<int> widths(rows[0].size());
  for (const auto& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      widths[column] = std::max<int>(widths[column], row[column].size());
    }
  }
  std::ostringstream table;
  for (const auto& row : rows) {
    if (&row != rows.data()) table << '\n';
    for (std::size_t column = 0; column < row.size(); ++column) {
      table << "  " << std::left << std::setw(widths[column]) << row[column];
    }
  }
  if (std::ssize(layout.hosts) > shown) table << "\n  and " << layout.hosts.size() - shown << " more";
  return table.str();
}

}  // namespace cgx::environments
