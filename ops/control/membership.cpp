#include "ops/control/membership.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace cgx::control {
namespace {

constexpr std::size_t kMostListed = 8;

}  // namespace

std::vector<int> Membership::global_ranks() const {
  std::vector<int> ranks(members.size());
  std::ranges::transform(members, ranks.begin(), &Member::global_rank);
  return ranks;
}

std::vector<std::vector<int>> Membership::hosts() const {
  std::vector<std::vector<int>> hosts;
  std::map<std::pair<std::string, std::string>, std::size_t> numbers;
  for (int each = 0; each < size(); ++each) {
    const auto [entry, added] =
        numbers.try_emplace({members[each].host, members[each].machine}, hosts.size());
    if (added) hosts.emplace_back();
    hosts[entry->second].push_back(each);
  }
  return hosts;
}

// Every one is spelt "rank N", which is what people search their logs for.
std::string Membership::describe(std::span<const int> ranks) const {
  std::vector<std::string> names;
  for (const int each : ranks) {
    const Member& member = members[each];
    names.push_back("rank " + std::to_string(member.global_rank) +
                    (member.host.empty() ? "" : " (" + member.host + ")"));
  }
  return join(names, ", ", kMostListed);
}

std::string Membership::describe_group() const {
  if (is_default) return "the default group";
  std::string text = "group " + name + " [";
  for (std::size_t i = 0; i < std::min(members.size(), kMostListed); ++i) {
    text += (i > 0 ? ", " : "") + std::to_string(members[i].global_rank);
  }
  return text + (members.size() > kMostListed ? ", ...]" : "]");
}

}  // namespace cgx::control
