#pragma once

// The process's live groups. torch's debug mode wraps a backend so that it cannot be recognised, and says
// nothing when the interpreter exits; both need a way to a group that does not lead through torch.

#include <memory>
#include <string>

#include "ops/group/group.h"

namespace cgx::group::registry {

// Before a group is made: shuts down what it replaces, and returns what it shares with the others.
std::shared_ptr<control::Process> prepare(const control::Membership& membership,
                                          control::Process::ProxyCheck is_proxy);

// While a group of these global ranks is being made: throws if that can no longer succeed.
// See control::Process::MemberCheck.
void check_members(const std::vector<std::int64_t>& ranks, bool failed);

// Ends the handshake of a group that is being made while no default group's monitor could, with this cause.
// No cause lets groups be made again.
void abandon_creation(const std::optional<std::string>& cause);

// The kind of the first fault that broke one of the live groups: see control::kFaultNames.
std::optional<std::string> first_fault();

// Whether that is the loss of a rank, which the others could go on without.
bool has_lost_a_rank();

void add(std::shared_ptr<Group> group);
void shut_down(const std::shared_ptr<Group>& group);

// With the error that ends the program, pending calls fail instead of being waited for.
void shut_down_all(const std::optional<std::string>& error);

// For a process that goes on in new groups. After a fault, a call on any of the old ones may never end.
void break_all_after_fault();

// Group::confirm_gpu_results, for every group.
void confirm_gpu_results(const std::string& purpose);

// By torch's name for the group. Null if that is not a cgx group.
std::shared_ptr<Group> find(const std::string& name);

// Whether torch_cgx's variables apply to plain all-reduces. They do, until this is set or the world changes.
void keep_plain_calls_exact();
bool plain_calls_are_exact();

}  // namespace cgx::group::registry
