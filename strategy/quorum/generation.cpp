#include "strategy/quorum/generation.h"

#include <algorithm>

#include "base/text.h"

namespace cgx::strategy {

std::vector<int> Generation::members() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(seats); ++rank) {
    if (seats[rank].process != 0) ranks.push_back(rank);
  }
  return ranks;
}

bool Generation::is_quorum(const std::vector<int>& ranks) const {
  const std::vector<int> all = members();
  const bool has_first = !all.empty() && std::ranges::count(ranks, all[0]) > 0;
  return 2 * ranks.size() + (has_first ? 1 : 0) > all.size();
}

std::optional<Healing> plan_healing(const std::vector<std::int64_t>& marks, bool are_alike) {
  const auto furthest = std::ranges::max_element(marks);
  if (furthest == marks.end() || *furthest == 0) return std::nullopt;
  return Healing{static_cast<int>(furthest - marks.begin()),
                 std::ranges::min(marks) != *furthest || (!are_alike && marks.size() > 1)};
}

std::string describe_change(const Generation& from, const Generation& to,
                            const std::vector<std::string>& hosts) {
  constexpr std::size_t kMostNames = 8;
  const auto only_in = [&](const Generation& one, const Generation& other) {
    std::vector<std::string> names;
    for (const int rank : one.members()) {
      if (!other.holds(rank, one.seats[rank].process))
        names.push_back(concat("rank ", rank, " (", hosts.at(rank), ")"));
    }
    return join(names, ", ", kMostNames);
  };
  std::vector<std::string> parts;
  if (const std::string lost = only_in(from, to); !lost.empty()) parts.push_back("lost " + lost);
  if (const std::string back = only_in(to, from); !back.empty()) parts.push_back("took back " + back);
  return parts.empty() ? "regrouped with the same ranks" : join(parts, " and ");
}

}  // namespace cgx::strategy
