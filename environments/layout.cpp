#include "environments/layout.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <numeric>
#include <set>

#include "environments/gpus.h"
#include "environments/host_list.h"
#include "environments/text.h"

namespace cgx::environments {
namespace {

constexpr std::size_t kMaxListed = 8;

using Group = std::vector<const Member*>;

std::string describe_hosts(const std::vector<std::string>& hosts) {
  std::string text;
  for (std::size_t index = 0; index < std::min(hosts.size(), kMaxListed); ++index) {
    text += (index > 0 ? ", " : "") + hosts[index];
  }
  return hosts.size() > kMaxListed ? join(text, " and ", hosts.size() - kMaxListed, " more") : text;
}

// As in "ranks 0-3 on node1, node2".
std::string describe_group(const Group& group) {
  std::set<int> ranks;
  std::vector<std::string> hosts;
  for (const Member* member : group) {
    ranks.insert(member->rank);
    hosts.push_back(member->host);
  }
  return join(describe_ranks({ranks.begin(), ranks.end()}), " on ", describe_hosts(distinct(hosts)));
}

// As in "2 for rank 0 on node1; 3 for rank 1 on node2", or nothing if all agree.
std::string describe_disagreement(const std::vector<Member>& members, int Member::*field) {
  std::map<int, Group> camps;
  for (const Member& member : members) camps[member.*field].push_back(&member);
  std::string text;
  if (camps.size() < 2) return text;
  std::size_t listed = 0;
  for (const auto& [value, camp] : camps) {
    if (listed++ < kMaxListed) text += join(text.empty() ? "" : "; ", value, " for ", describe_group(camp));
  }
  return text;
}

// Keeps the launcher's local ranks if they number the host's processes, and otherwise counts by rank.
void number_locally(Group& group, Layout& layout) {
  Group by_claim = group;
  std::ranges::stable_sort(by_claim, {}, &Member::local_rank);
  int expected = 0;
  if (std::ranges::all_of(by_claim, [&](const Member* member) { return member->local_rank == expected++; })) {
    group = by_claim;
  }
  int place = 0;
  for (const Member* member : group) {
    layout.seats[member->rank].local_rank = member->local_rank_is_fixed ? member->local_rank : place;
    ++place;
  }
}

[[noreturn]] void refuse_crowd(const Member& unseated, const Group& group) {
  const auto competes = [&](const Member* other) {
    return std::ranges::any_of(other->gpus, [&](const Gpu& theirs) {
      return std::ranges::any_of(unseated.gpus,
                                 [&](const Gpu& ours) { return same_gpu(ours.name, theirs.name); });
    });
  };
  Group crowd;
  std::ranges::copy_if(group, std::back_inserter(crowd), competes);
  if (unseated.gpus.size() == 1) {
    throw Refusal(
        "There are more processes than GPUs: ", describe_group(crowd), " would use the same GPU (",
        unseated.gpus[0].name,
        "). Give each process its own, with CUDA_VISIBLE_DEVICES or `srun --gpus-per-task=1`, or start "
        "fewer on this host.");
  }
  throw Refusal("There are more processes than GPUs: ", describe_group(crowd), " are ", crowd.size(),
                " processes for ", unseated.gpus.size(),
                " GPUs. Start one process per GPU; under Slurm, `--gpus-per-task=1` keeps the two in step.");
}

// Each process takes its first GPU that is still free. Those with the least choice go first.
void hand_out_gpus(Group group, Layout& layout) {
  std::ranges::stable_sort(group, {}, [](const Member* member) { return member->gpus.size(); });
  std::vector<std::string> taken;
  for (const Member* member : group) {
    if (member->gpus.empty()) continue;
    const auto free = std::ranges::find_if(member->gpus, [&](const Gpu& gpu) {
      return std::ranges::none_of(taken, [&](const auto& name) { return same_gpu(name, gpu.name); });
    });
    if (free == member->gpus.end()) refuse_crowd(*member, group);
    taken.push_back(free->name);
    layout.seats[member->rank].device = free->index;
  }
}

void check_one_kind_of_device(const std::vector<Member>& members) {
  Group with, without;
  for (const Member& member : members) (member.gpus.empty() ? without : with).push_back(&member);
  if (with.empty() || without.empty()) return;
  throw Refusal("There is no GPU for ", describe_group(without), ", while ", describe_group(with),
                " would use one. Give every process a GPU, or pass accelerator=\"cpu\".");
}

std::string describe_devices(const Layout& layout, const std::vector<int>& ranks) {
  std::vector<int> devices;
  devices.reserve(ranks.size());
  for (const int rank : ranks) devices.push_back(layout.seats[rank].device);
  if (devices[0] == kNone) return "CPU";
  if (devices.size() > 1 && std::ranges::min(devices) == std::ranges::max(devices)) {
    return join("GPU ", devices[0], " of each process");
  }
  return "GPU " + describe_numbers(devices);
}

}  // namespace

std::vector<int> Layout::ranks_on(int node) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(seats); ++rank) {
    if (seats[rank].node == node) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return seats[rank].local_rank; });
  return ranks;
}

void check_agreement(const std::vector<Member>& members) {
  for (const Member& member : members) {
    if (member.problem.empty()) continue;
    throw Refusal(member.rank == kNone ? "A process" : join("Rank ", member.rank), " on ", member.host,
                  " cannot take part: ", member.problem);
  }
  if (const auto text = describe_disagreement(members, &Member::format_version); !text.empty()) {
    throw Refusal("The versions of the packed format differ: ", text,
                  ". Install the same version of lightning-cgx on every host.");
  }
  if (const auto text = describe_disagreement(members, &Member::world_size); !text.empty()) {
    throw Refusal("The world sizes differ: ", text,
                  ". Give every process the same WORLD_SIZE, or the same devices and num_nodes.");
  }
  std::map<int, const Member*> claims;
  for (const Member& member : members) {
    if (member.rank < 0 || member.rank >= member.world_size) {
      throw Refusal("Rank ", member.rank, " on ", member.host, " is not below the world size ",
                    member.world_size, ".");
    }
    const auto [claim, is_first] = claims.emplace(member.rank, &member);
    if (is_first) continue;
    throw Refusal("Rank ", member.rank, " is claimed twice: by process ", claim->second->pid, " on ",
                  claim->second->host, " and by process ", member.pid, " on ", member.host,
                  ". Give every process its own RANK, and every job its own MASTER_PORT.");
  }
}

Layout arrange(std::vector<Member> members) {
  check_agreement(members);
  if (members.empty() || std::ssize(members) != members[0].world_size) {
    throw Refusal("The roll call was counted as complete with ", count_of(members.size(), "process"),
                  ". Something else writes to its store; give this job its own MASTER_PORT.");
  }
  std::ranges::sort(members, {}, &Member::rank);
  check_one_kind_of_device(members);

  Layout layout;
  layout.seats.resize(members.size());
  std::map<std::pair<std::string, std::string>, int> nodes;
  std::vector<Group> groups;
  for (const Member& member : members) {
    const auto [node, is_new] = nodes.emplace(std::pair(member.host, member.machine), groups.size());
    if (is_new) {
      groups.emplace_back();
      layout.hosts.push_back(member.host);
    }
    groups[node->second].push_back(&member);
    layout.seats[member.rank].node = node->second;
    if (layout.outside_address.empty()) layout.outside_address = member.address;
  }
  for (Group& group : groups) {
    number_locally(group, layout);
    hand_out_gpus(group, layout);
  }
  return layout;
}

std::string describe_absent(const std::vector<Member>& members, int world_size,
                            const std::vector<std::string>& hosts) {
  std::vector<int> absent(world_size);
  std::iota(absent.begin(), absent.end(), 0);
  Group present;
  std::set<int> ranks;
  std::set<std::string_view> heard_from;
  for (const Member& member : members) {
    present.push_back(&member);
    ranks.insert(member.rank);
    heard_from.insert(short_name(member.host));
  }
  std::erase_if(absent, [&](int rank) { return ranks.contains(rank); });
  auto text = join(describe_ranks(absent), " of ", world_size, " (present: ", describe_group(present));

  auto silent = hosts;
  std::erase_if(silent, [&](const auto& host) { return heard_from.contains(short_name(host)); });
  // A scheduler's names for its nodes need not be their host names.
  const bool names_match = hosts.size() - silent.size() == heard_from.size();
  if (names_match && !silent.empty()) text += "; nobody from " + describe_hosts(silent);
  return text + ")";
}

std::string describe(const Layout& layout) {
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
