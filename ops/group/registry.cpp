#include "ops/group/registry.h"

#include <unistd.h>

#include <map>

namespace cgx::group::registry {
namespace {

struct Registry {
  pid_t process = getpid();
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Group>> groups;
  std::shared_ptr<control::Process> shared;
  std::atomic<bool> plain_calls_are_exact = false;
};

// Never destroyed. In a forked child the groups' threads do not exist, so it starts afresh.
Registry& state() {
  static std::atomic<Registry*> current = new Registry;
  if (current.load()->process != getpid()) current = new Registry;
  return *current;
}

std::map<std::string, std::shared_ptr<Group>> live_groups() {
  const std::scoped_lock lock(state().mutex);
  return state().groups;
}

std::shared_ptr<control::Process> shared_process() {
  const std::scoped_lock lock(state().mutex);
  return state().shared;
}

}  // namespace

std::shared_ptr<control::Process> prepare(const control::Membership& membership,
                                          control::Process::ProxyCheck is_proxy) {
  if (membership.is_default) {
    shut_down_all(std::nullopt);
    state().plain_calls_are_exact = false;
  } else if (const std::shared_ptr<Group> replaced = find(membership.name)) {
    shut_down(replaced);
  }
  const std::scoped_lock lock(state().mutex);
  if (state().groups.empty()) state().shared = std::make_shared<control::Process>(is_proxy);
  return state().shared;
}

void check_members(const std::vector<std::int64_t>& ranks, bool failed) {
  const std::shared_ptr<control::Process> process = shared_process();
  if (ranks.empty() || !process) return;  // what is known is of the world that a new default group replaces
  if (const auto cause = process->check_members({ranks.begin(), ranks.end()}, failed)) {
    throw c10::DistBackendError("cgx: cannot create a group: " + cause->text);
  }
}

void abandon_creation(const std::optional<std::string>& cause) {
  const std::shared_ptr<control::Process> process = shared_process();
  if (!process) return;
  process->set_member_check([cause](const std::vector<int>& /*ranks*/, bool /*failed*/) {
    return cause ? std::optional(control::Cause{control::FaultKind::kFailed, *cause}) : std::nullopt;
  });
}

std::optional<std::string> first_fault() {
  if (live_groups().empty()) return std::nullopt;
  const std::shared_ptr<control::Process> process = shared_process();
  const auto name_of = [](const control::Cause& cause) {
    return control::kFaultNames[static_cast<int>(cause.kind)];
  };
  for (const auto& [name, cause] : process->faults()) {
    if (const std::shared_ptr<Group> group = find(name); group && group->is_broken()) return name_of(cause);
  }
  if (const auto cause = process->deadlock()) return name_of(*cause);  // which is about to break them all
  return std::nullopt;
}

bool has_lost_a_rank() {
  const std::optional<std::string> fault = first_fault();
  return fault == "died" || fault == "unresponsive" || fault == "left";
}

void add(std::shared_ptr<Group> group) {
  const std::scoped_lock lock(state().mutex);
  const std::string name = group->membership().name;
  state().groups[name] = std::move(group);
}

void shut_down(const std::shared_ptr<Group>& group) {
  if (find(group->membership().name) != group) return;
  group->shut_down();
  const std::scoped_lock lock(state().mutex);
  state().groups.erase(group->membership().name);
}

void shut_down_all(const std::optional<std::string>& error) {
  const auto groups = live_groups();
  for (const auto& [name, group] : groups) {
    const control::Membership& membership = group->membership();
    if (error) group->abort(membership.describe(membership.rank) + " ended with " + *error);
  }
  for (const auto& [name, group] : groups) shut_down(group);
}

void break_all_after_fault() {
  if (!first_fault()) return;
  const auto faults = shared_process()->faults();
  for (const auto& [name, group] : live_groups()) {
    if (!faults.empty()) group->monitor()->raise(faults[0].second.text, faults[0].second.kind);
  }
}

void confirm_gpu_results(const std::string& purpose) {
  for (const auto& [name, group] : live_groups()) group->confirm_gpu_results(purpose);
}

std::shared_ptr<Group> find(const std::string& name) {
  const std::scoped_lock lock(state().mutex);
  const auto entry = state().groups.find(name);
  return entry == state().groups.end() ? nullptr : entry->second;
}

void keep_plain_calls_exact() {
  state().plain_calls_are_exact = true;
}

bool plain_calls_are_exact() {
  return state().plain_calls_are_exact;
}

}  // namespace cgx::group::registry
