#pragma once

#include <vector>

#include "ops/group/callback_pool.h"
#include "ops/group/group.h"
#include "strategy/step/team.h"

namespace cgx::strategy {

// A Team over process groups, and the only holder of them in a run. Its records travel between the groups'
// monitors; see control::Bulletin. It lasts for one generation, and serves one thread at a time.
class GroupTeam final : public Team {
 public:
  using GroupPtr = std::shared_ptr<group::Group>;

  GroupTeam(GroupPtr world, GroupPtr host, std::int64_t generation)
      : generation_(generation), groups_{std::move(world), std::move(host)} {}

  Scope add(GroupPtr group);
  // Throws once the team has been disbanded.
  group::Group& group(Scope scope) const;
  // Lets go of all groups, so nothing that is left of this generation can make a call in one.
  void disband() { groups_.clear(); }

  int rank() const override { return group(Scope::kWorld).membership().rank; }
  int size() const override { return group(Scope::kWorld).membership().size(); }
  std::vector<int> lost_ranks() const override { return group(Scope::kWorld).monitor()->lost_ranks(); }
  ExchangePtr exchange(Scope scope, const std::string& place, Blob record) override;

  // Posts a Reading under a name, which any rank may leave out. `stage` grows as the program goes on. A value
  // that is on a GPU follows when the GPU has got there.
  ExchangePtr post_metric(const std::string& name, std::int64_t stage, const at::Tensor& value, double weight,
                          bool within_host);

  // While this holds, to lose any rank is a fault, and not only one that is being waited for.
  void expect_all_to_live(bool expects) const;

  // For one rank alone. Whoever waits for it, in any group, gets an error with this text. This does not wait,
  // and leaves the groups usable if all ranks do the same. See kFailureSignature.
  void announce_failure(const std::string& error) const;

 private:
  const std::int64_t generation_;
  std::vector<GroupPtr> groups_;  // by scope
  group::CallbackPool couriers_;
};

// Some ranks of a team. An object that makes calls among them keeps this, and asks for the group each time.
struct Subteam {
  std::shared_ptr<GroupTeam> team;
  Team::Scope scope;

  group::Group& group() const { return team->group(scope); }
  const control::Membership& membership() const { return group().membership(); }
};

}  // namespace cgx::strategy
