#pragma once

#include <array>

#include "ops/group/callback_pool.h"
#include "ops/group/group.h"
#include "strategy/step/team.h"

namespace cgx::strategy {

// A Team over process groups, and the only holder of them in a run. Its records travel between the groups'
// monitors; see control::Bulletin.
class GroupTeam final : public Team {
 public:
  using GroupPtr = std::shared_ptr<group::Group>;

  GroupTeam(GroupPtr world, GroupPtr host) : groups_{std::move(world), std::move(host)} {}

  group::Group& group(Scope scope) const { return *groups_.at(static_cast<std::size_t>(scope)); }

  int size() const override { return group(Scope::kWorld).membership().size(); }
  ExchangePtr exchange(Scope scope, const std::string& place, Blob record) override;

  // Posts a Reading under a name, which any rank may leave out. `stage` grows as the program goes on. A value
  // that is on a GPU follows when the GPU has got there.
  ExchangePtr post_metric(Scope scope, const std::string& name, std::int64_t stage, const at::Tensor& value,
                          double weight);

 private:
  const std::array<GroupPtr, 2> groups_;
  group::CallbackPool couriers_;
};

}  // namespace cgx::strategy
