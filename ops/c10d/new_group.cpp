// Makes and ends groups for the Python shim. torch can pass a ProcessGroup to an op, but not a Backend or a
// Store, so each of those crosses inside a ProcessGroup made for the purpose.

#include <c10/util/thread_name.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <numeric>

#include "ops/c10d/backend.h"
#include "ops/c10d/bindings.h"
#include "ops/c10d/torch_store.h"
#include "ops/c10d/versions.h"
#include "ops/control/handshake.h"
#include "ops/control/interrupts.h"
#include "ops/group/registry.h"
#include "ops/group/work.h"

namespace cgx::adapter {
namespace {

// On the CPU a backward pass runs on the thread that starts it. On a GPU that thread waits while one of
// autograd's own runs the pass, and makes DDP's calls.
bool runs_backward_for_another_thread() {
  return torch::autograd::get_current_graph_task_id() != -1 &&
         c10::getThreadName().starts_with("pt_autograd");
}

control::Membership membership_of(const c10d::ProcessGroup& carrier, std::string name,
                                  std::vector<std::int64_t> ranks) {
  control::Membership membership{std::move(name), ranks.empty(), carrier.getRank(), {}};
  if (membership.is_default) {
    ranks.resize(carrier.getSize());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  for (const std::int64_t rank : ranks) membership.members.push_back({static_cast<int>(rank)});
  return membership;
}

// A group is made in two steps, because only Python can construct its Gloo. The ranks meet first: whatever
// is wrong with them is then found by us, and not by a timeout of Gloo's.
class NewGroup final : public torch::CustomClassHolder {
 public:
  // `ranks` are the members' global ranks, or empty for the default group.
  NewGroup(ProcessGroupPtr carrier, std::string name, std::vector<std::int64_t> ranks,
           std::int64_t world_size, std::int64_t timeout_ms)
      : carrier_(std::move(carrier)),
        config_(group::with_torch_errors(group::Config::read)),
        world_size_(static_cast<int>(world_size)),
        timeout_(timeout_ms) {
    group::with_torch_errors(group::CompressionVariables::read);
    control::Membership membership = membership_of(*carrier_, std::move(name), std::move(ranks));
    process_ = group::registry::prepare(membership, runs_backward_for_another_thread);
    const std::string group = membership.describe_group();
    TorchStore store(versions::store_of(*carrier_));
    try {
      connections_ =
          control::connect_members(store, std::move(membership), config_.describe(), timeout_, *process_);
    } catch (const std::exception& error) {
      throw c10::DistBackendError("cgx: cannot create " + group + ": " + message_of(error));
    }
  }

  // For Gloo's keys, which must not be those of an earlier group of the same name.
  std::string nonce() const { return connections_.nonce; }

  // Takes Gloo from the carrier and puts the cgx backend in `result`.
  void finish(c10::intrusive_ptr<c10d::ProcessGroup> result) {
    const auto monitor = std::make_shared<control::Monitor>(
        std::move(connections_.membership), std::move(connections_.sockets), process_,
        control::Monitor::Options{config_.check_agreement, config_.liveness_timeout});
    auto group = std::make_shared<group::Group>(
        group::GroupContext{config_, world_size_, connections_.nonce, monitor}, timeout_,
        versions::store_of(*carrier_), carrier_->getBackend(at::kCPU));
    if (config_.wants_mpi() && group->membership().is_default) group->start_mpi();
    group::registry::add(group);
    result->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM,
                       c10::make_intrusive<Backend>(std::move(group), timeout_));
  }

 private:
  const ProcessGroupPtr carrier_;
  const group::Config config_;
  const int world_size_;
  const Duration timeout_;
  std::shared_ptr<control::Process> process_;
  control::Connections connections_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.class_<NewGroup>("_NewGroup")
      .def(torch::init<ProcessGroupPtr, std::string, std::vector<std::int64_t>, std::int64_t, std::int64_t>())
      .def("nonce", &NewGroup::nonce)
      .def("finish", &NewGroup::finish);
  library.def(
      "_add_backend(__torch__.torch.classes.c10d.ProcessGroup group, str name, int[] ranks, int timeout_ms) "
      "-> "
      "()");  // the shim implements it
  library.def("_variable_warnings", [] { return group::with_torch_errors(group::variable_warnings); });
  library.def("_count_interrupts", control::count_interrupts);
  library.def("_check_members", group::registry::check_members);
  library.def("_fault", group::registry::first_fault);
  library.def("_has_lost_a_rank", group::registry::has_lost_a_rank);
  library.def("_break_groups_after_fault", group::registry::break_all_after_fault);
  library.def("_shut_down_groups", group::registry::shut_down_all);
}

}  // namespace cgx::adapter
