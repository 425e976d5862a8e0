#include "strategy/step/group_team.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "base/hash.h"
#include "ops/group/wait_observer.h"
#include "ops/group/work.h"
#include "strategy/step/metrics.h"
#include "strategy/timing/instant.h"

namespace cgx::strategy {
namespace {

constexpr std::size_t kLongestError = 600;

class BulletinExchange final : public Team::Exchange {
 public:
  BulletinExchange(const group::Group& group, control::Bulletin::Ticket ticket, std::string text)
      : monitor_(group.monitor()),
        timeout_(group.timeout()),
        ticket_(std::move(ticket)),
        text_(std::move(text)) {}

  bool has_arrived() const override { return monitor_->has_replies(ticket_); }

  Team::Replies wait() override {
    const group::ObservedWait observed;
    const control::Wait wait{text_, timeout_, ticket_.position.calls + 1};
    const control::Monitor::Watch watch(*monitor_, wait);
    std::optional<control::Monitor::Blocking> blocking;
    if (ticket_.is_ballot()) blocking.emplace(*monitor_, wait);
    return group::with_torch_errors([&] { return monitor_->await_replies(ticket_, wait); });
  }

 private:
  const std::shared_ptr<control::Monitor> monitor_;
  const std::chrono::milliseconds timeout_;
  const control::Bulletin::Ticket ticket_;
  const std::string text_;
};

}  // namespace

Team::Scope GroupTeam::add(GroupPtr group) {
  auto found = std::ranges::find(groups_, group);
  if (found == groups_.end()) found = groups_.insert(found, std::move(group));
  return static_cast<Scope>(found - groups_.begin());
}

group::Group& GroupTeam::group(Scope scope) const {
  TORCH_CHECK(!groups_.empty(), "cgx: this model was wrapped for generation ", generation_,
              ", and the ranks have regrouped since. Take trainer.strategy.model anew");
  return *groups_.at(static_cast<std::size_t>(scope));
}

Team::ExchangePtr GroupTeam::exchange(Scope scope, const std::string& place, Blob record) {
  const std::string text = "the exchange of records " + place;
  control::Bulletin::Ticket ticket = group::with_torch_errors([&] {
    return group(scope).monitor()->cast({.text = text, .signature = hash_of(text)}, std::move(record));
  });
  return std::make_shared<BulletinExchange>(group(scope), std::move(ticket), text);
}

Team::ExchangePtr GroupTeam::post_metric(const std::string& name, std::int64_t stage, const at::Tensor& value,
                                         double weight, bool within_host) {
  const Scope scope = within_host ? Scope::kHost : Scope::kWorld;
  const std::shared_ptr<control::Monitor> monitor = group(scope).monitor();
  const auto reading = [weight](const at::Tensor& number) {
    return to_blob(Reading{number.item<double>(), weight});
  };
  const control::Bulletin::Ticket ticket =
      monitor->post(name, stage, value.is_cpu() ? std::optional(reading(value)) : std::nullopt);
  if (!value.is_cpu()) {
    couriers_.run([=, copy = std::make_shared<HostCopy>(value)] {
      try {
        monitor->fill(ticket, reading(copy->wait()));
      } catch (const std::exception& error) {
        monitor->raise("the metric '" + name + "' could not be read from its device: " + message_of(error));
      }
    });
  }
  return std::make_shared<BulletinExchange>(group(scope), ticket, "the synced metric '" + name + "'");
}

void GroupTeam::expect_all_to_live(bool expects) const {
  for (const Scope scope : {Scope::kWorld, Scope::kHost}) group(scope).monitor()->expect_all_to_live(expects);
}

void GroupTeam::announce_failure(const std::string& error) const {
  for (auto each = groups_.begin(); each != groups_.end(); ++each) {
    group::Group& group = **each;
    const bool is_repeated = std::find(groups_.begin(), each, *each) != each;  // the host may be the world
    if (is_repeated || group.is_broken() || !group.checks_agreement()) continue;
    try {
      group.run({.call = {.text = "ended with " + printable(error, kLongestError),
                          .signature = control::kFailureSignature},
                 .issue = [](c10d::Backend&, group::Staging&) { return group::WorkPtr(); }});
    } catch (const c10::DistBackendError&) {
      continue;  // it has just broken, so its ranks know
    }
  }
}

}  // namespace cgx::strategy
