// What the Python shim calls. torch can pass a ProcessGroup to an op, but not a Backend or a Store, so each
// of those crosses inside a ProcessGroup made for the purpose.

#include "ops/backend/bindings.h"

#include <torch/library.h>

#include <numeric>

#include "ops/backend/backend.h"
#include "ops/backend/control/interrupts.h"
#include "ops/backend/registry.h"
#include "ops/backend/work.h"
#include "ops/backend/worker.h"

namespace cgx::backend {
namespace {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

class TorchStore final : public control::Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  bool has(const std::vector<std::string>& keys) override { return store_->check(keys); }
  void erase(const std::string& key) override { store_->deleteKey(key); }

  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    return c10::fmap(store_->multiGet(keys),
                     [](const auto& bytes) { return std::string(bytes.begin(), bytes.end()); });
  }

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
};

control::Roster roster_of(const c10d::ProcessGroup& carrier, std::string name,
                          std::vector<std::int64_t> ranks) {
  control::Roster roster{std::move(name), ranks.empty(), carrier.getRank(), {}};
  if (roster.is_default) {
    ranks.resize(carrier.getSize());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  for (const std::int64_t rank : ranks) roster.members.push_back({static_cast<int>(rank)});
  return roster;
}

// A group is made in two steps, because only Python can construct its Gloo. The ranks meet first: whatever
// is wrong with them is then found by us, and not by a timeout of Gloo's.
class NewGroup final : public torch::CustomClassHolder {
 public:
  // `ranks` are the members' global ranks, or empty for the default group.
  NewGroup(ProcessGroupPtr carrier, std::string name, std::vector<std::int64_t> ranks,
           std::int64_t world_size, std::int64_t timeout_ms)
      : carrier_(std::move(carrier)),
        setting_{with_torch_errors(Config::read), static_cast<int>(world_size),
                 std::chrono::milliseconds(timeout_ms)} {
    with_torch_errors(CompressionVariables::read);
    control::Roster roster = roster_of(*carrier_, std::move(name), std::move(ranks));
    process_ = registry::prepare(roster);
    const std::string group = roster.describe_group();
    TorchStore store(carrier_->getStore());
    try {
      meeting_ = control::meet(store, std::move(roster), group + " and " + setting_.config.describe(),
                               setting_.timeout, *process_);
    } catch (const std::exception& error) {
      throw c10::DistBackendError("cgx: cannot create " + group + ": " + message_of(error));
    }
  }

  // For Gloo's keys, which must not be those of an earlier group of the same name.
  std::string nonce() const { return meeting_.nonce; }

  // Takes Gloo from the carrier and puts the cgx backend in `result`.
  void finish(c10::intrusive_ptr<c10d::ProcessGroup> result) {
    auto group = std::make_shared<Group>(std::move(meeting_), setting_, carrier_->getStore(),
                                         carrier_->getBackend(at::kCPU), process_);
    if (setting_.config.wants_mpi() && group->roster().is_default) group->start_mpi();
    registry::add(group);
    result->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::CUSTOM,
                       c10::make_intrusive<Backend>(std::move(group), setting_.timeout));
  }

 private:
  const ProcessGroupPtr carrier_;
  const Group::Setting setting_;
  std::shared_ptr<control::Process> process_;
  control::Meeting meeting_;
};

WorkPtr all_reduce_op(const at::Tensor& tensor, const ProcessGroupPtr& process_group, bool average,
                      std::int64_t bits, const std::string& codec, std::optional<std::int64_t> block_size) {
  const codec::Settings settings =
      with_torch_errors([&] { return codec::parse_settings(bits, codec, block_size); });
  const std::shared_ptr<Group> group = group_of(*process_group);
  if (settings.exact() && !Group::can_compress(tensor)) {
    return group->all_reduce_exactly({tensor},
                                     {.reduceOp = average ? c10d::ReduceOp::AVG : c10d::ReduceOp::SUM});
  }
  const std::uint64_t seed = settings.exact() ? 0 : group->next_seed();
  return group->all_reduce(tensor,
                           {{{tensor.numel(), settings, 0}}, average, seed, group->config().wants_mpi()});
}

}  // namespace

std::shared_ptr<Group> group_of(const c10d::ProcessGroup& process_group) {
  std::shared_ptr<Group> group = registry::find(process_group.getGroupName());
  TORCH_CHECK_VALUE(group, "compression needs a process group with the cgx backend, but this one's is '",
                    process_group.getBackendName(),
                    "'. Create it with init_process_group(\"cgx\") or new_group(backend=\"cgx\")");
  return group;
}

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.class_<NewGroup>("_NewGroup")
      .def(torch::init<ProcessGroupPtr, std::string, std::vector<std::int64_t>, std::int64_t, std::int64_t>())
      .def("nonce", &NewGroup::nonce)
      .def("finish", &NewGroup::finish);
  library.def("_all_reduce", all_reduce_op);
  library.def(
      "_add_nccl(__torch__.torch.classes.c10d.ProcessGroup carrier, str name, int[] ranks, "
      "int timeout_ms) -> ()");  // the shim implements it
  library.def("_variable_warnings", [] { return with_torch_errors(variable_warnings); });
  library.def("_count_interrupts", control::count_interrupts);
  library.def("_keep_plain_calls_exact", registry::keep_plain_calls_exact);
  library.def("_check_members", registry::check_members);
  library.def("_confirm_gpu_results", registry::confirm_gpu_results);
  library.def("_shut_down_groups", registry::shut_down_all);
}

}  // namespace cgx::backend
