#include "ops/control/membership.h"

#include <algorithm>
#include <map>

#include "base/record.h"
#include "base/text.h"

namespace cgx::control {
namespace {

constexpr std::size_t kMostListed = 8;

}  // namespace

void RankList::add(const RankList& others) {
  lowest.insert(lowest.end(), others.lowest.begin(), others.lowest.end());
  std::ranges::sort(lowest);
  lowest.resize(std::min(lowest.size(), kMostListed));
  count += others.count;
}

void Membership::require(int member) const {
  record::require(member >= 0 && member < size());
}

void Membership::require(const RankList& ranks) const {
  record::require(!ranks.lowest.empty() && std::ssize(ranks.lowest) <= ranks.count && ranks.count <= size());
  for (const int member : ranks.lowest) require(member);
}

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

std::string Membership::describe(std::span<const int> ranks) const {
  RankList list;
  for (const int each : ranks) list.add(RankList::of(each));
  return describe(list);
}

// Every one is spelt "rank N", which is what people search their logs for.
std::string Membership::describe(const RankList& ranks) const {
  std::vector<std::string> names;
  for (const int each : ranks.lowest) {
    const Member& member = members[each];
    names.push_back("rank " + std::to_string(member.global_rank) +
                    (member.host.empty() ? "" : " (" + member.host + ")"));
  }
  const std::int64_t unnamed = ranks.count - std::ssize(names);
  return join(names) + (unnamed > 0 ? concat(" and ", unnamed, " more") : "");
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
