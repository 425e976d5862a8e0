#include "ops/backend/registry.h"

#include <unistd.h>

#include <map>

namespace cgx::backend::registry {
namespace {

struct State {
  pid_t process = getpid();
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Group>> groups;
  std::shared_ptr<control::Process> order;
  std::atomic<bool> plain_calls_are_exact = false;
};

// Never destroyed. In a forked child the groups' threads do not exist, so it starts afresh.
State& state() {
  static std::atomic<State*> current = new State;
  if (current.load()->process != getpid()) current = new State;
  return *current;
}

}  // namespace

std::shared_ptr<control::Process> prepare(const control::Roster& roster) {
  if (roster.is_default) {
    shut_down_all(std::nullopt);
    state().plain_calls_are_exact = false;
  } else if (const std::shared_ptr<Group> replaced = find(roster.name)) {
    shut_down(replaced);
  }
  const std::scoped_lock lock(state().mutex);
  if (state().groups.empty()) state().order = std::make_shared<control::Process>();
  return state().order;
}

void check_members(const std::vector<std::int64_t>& /*ranks*/) {
  std::unique_lock lock(state().mutex);
  const std::shared_ptr<control::Process> process = state().order;
  lock.unlock();
  if (!process || process->first_fault().empty()) return;
  throw c10::DistBackendError("cgx: cannot create a group: " + process->first_fault());
}

void add(std::shared_ptr<Group> group) {
  const std::scoped_lock lock(state().mutex);
  const std::string name = group->roster().name;
  state().groups[name] = std::move(group);
}

void shut_down(const std::shared_ptr<Group>& group) {
  if (find(group->roster().name) != group) return;
  group->shut_down();
  const std::scoped_lock lock(state().mutex);
  state().groups.erase(group->roster().name);
}

void shut_down_all(const std::optional<std::string>& cause) {
  std::unique_lock lock(state().mutex);
  const auto groups = state().groups;
  lock.unlock();
  for (const auto& [name, group] : groups) {
    if (cause) group->abort(*cause);
  }
  for (const auto& [name, group] : groups) shut_down(group);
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

}  // namespace cgx::backend::registry
