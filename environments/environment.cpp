// The launch, the roll call and the startup's monitor, as the Python shim sees them.

#include <torch/custom_class.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/thread.h"
#include "environments/libraries.h"
#include "environments/rendezvous.h"
#include "environments/report.h"
#include "environments/startup_monitor.h"
#include "ops/c10d/torch_store.h"
#include "ops/c10d/versions.h"
#include "ops/group/registry.h"

namespace cgx::environments {
namespace {

// How long a process that is already refused tries to tell the others.
constexpr Duration kFarewell = std::chrono::seconds(5);

std::shared_ptr<Store> open_store(const std::string& address, int port, std::optional<int> listener) {
  c10d::TCPStoreOptions options;
  options.port = port;
  options.isServer = listener.has_value();
  options.multiTenant = true;  // so that a later init_process_group() can share the port
  options.masterListenFd = listener;
  options.useLibUV = versions::kLibuvTakesListeners;
  options.waitWorkers = false;
  options.timeout = std::chrono::seconds(30);
  return TorchStore::guarded(
      [&] { return std::make_shared<TorchStore>(c10::make_intrusive<c10d::TCPStore>(address, options)); });
}

// A wait on a TCPStore blocks every other user of that connection, so we make our own. Other stores are
// shared: the end of a FileStore's clone counts as a rank's, and the last of those removes the file.
std::shared_ptr<Store> connect_beside(const c10::intrusive_ptr<c10d::Store>& store) {
  if (tcp_store_in(*store) == nullptr) return std::make_shared<TorchStore>(store);
  return TorchStore::guarded([&] { return std::make_shared<TorchStore>(versions::clone_tcp_store(*store)); });
}

Duration from_seconds(double seconds) {
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

using Texts = c10::Dict<std::string, std::string>;

Texts to_dict(const Variables::Map& variables) {
  Texts dict;
  for (const auto& [name, value] : variables) dict.insert(name, value);
  return dict;
}

// Numbers come as text, so that none is too large to be refused in our own words.
Request parse_request(const Texts& arguments) {
  Variables::Map values;
  for (const auto& argument : arguments) {
    if (trim(argument.value()).empty())
      throw std::invalid_argument(argument.key() + " is empty; leave it out.");
    values[argument.key()] = argument.value();
  }
  const Variables given(values);
  try {
    Request request;
    request.launcher = given.text("launcher");
    if (request.launcher) check_launcher_name(*request.launcher);
    request.global_rank = given.index("global_rank");
    request.world_size = given.count("world_size");
    request.local_rank = given.index("local_rank");
    request.device_index = given.integer("device_index", 0, kMaxGpus - 1);
    request.main_address = given.address("main_address");
    request.main_port = given.port("main_port");
    request.devices = given.integer("devices", 1, kMaxGpus).value_or(1);
    request.num_nodes = given.count("num_nodes").value_or(1);
    request.has_group = given.has("has_group");
    request.after_group = given.has("after_group");
    request.is_interactive = given.has("is_interactive");
    request.self_launch = given.text("self_launch").value_or("");
    return request;
  } catch (const Refusal& refusal) {
    throw std::invalid_argument(refusal.what());
  }
}

// A StartupMonitor whose faults also end the handshake of the group that is being made.
class Startup : public torch::CustomClassHolder {
 public:
  explicit Startup(StartupMonitor::Options options) : monitor_(with_liveness_timeout(std::move(options))) {}

  // For a group that no roll call has come before. `carrier` has its store, and this rank's place in it.
  Startup(const c10::intrusive_ptr<c10d::ProcessGroup>& carrier, std::int64_t global_rank)
      : Startup({.rank = carrier->getRank(),
                 .size = carrier->getSize(),
                 .name = name_of(global_rank, host_name()),
                 .store_owner = "the store's process (as a rule, rank 0)",
                 .connect = [store = versions::store_of(*carrier)] { return connect_beside(store); }}) {}

  static std::string name_of(std::int64_t rank, const std::string& host) {
    return concat("rank ", rank, " (", host, ")");
  }

  // `failed` says that a step has just ended with an error, which another rank's fault may explain.
  std::optional<std::string> fault(bool failed) {
    std::optional<std::string> fault = failed ? monitor_.explain_error() : monitor_.fault();
    if (fault) group::registry::abandon_creation(fault);
    has_abandoned_ = has_abandoned_ || fault;
    return fault;
  }

  void leave(const std::optional<std::string>& error) {
    monitor_.leave(error);
    if (has_abandoned_) group::registry::abandon_creation(std::nullopt);
  }

 private:
  // A malformed CGX_ variable is one of the errors that the monitor must be there to report.
  static StartupMonitor::Options with_liveness_timeout(StartupMonitor::Options options) {
    try {
      options.liveness_timeout = group::Config::read().liveness_timeout;
    } catch (const std::invalid_argument&) {
      options.liveness_timeout = group::Config().liveness_timeout;
    }
    return options;
  }

  StartupMonitor monitor_;
  bool has_abandoned_ = false;
};

// One reading of this process's variables, and at most one roll call. Not for several threads.
class Environment : public torch::CustomClassHolder {
 public:
  explicit Environment(const Texts& arguments) : request_(parse_request(arguments)) {
    try {
      launch_ = detect(variables_, request_);
    } catch (const Refusal& refusal) {
      problem_ = refusal.what();
    }
  }

  bool is_refused() const { return !problem_.empty(); }

  // The fields of the shim's Place. Until the roll has been called, what the launcher leaves open is a guess.
  c10::IValue place() const {
    const Launch& launch = checked_launch();
    const JobLayout& layout = result_.layout;
    int local_size = launch.local_size.value_or(std::min(request_.devices, launch.world_size));
    int num_nodes = launch.num_nodes.value_or((launch.world_size + local_size - 1) / local_size);
    Placement own{launch.node_rank.value_or(launch.rank / local_size),
                  launch.local_rank.value_or(launch.rank % local_size),
                  request_.device_index.value_or(kNone)};
    std::vector<std::int64_t> local_devices;
    if (has_result()) {
      own = layout.placements[launch.rank];
      for (const int rank : layout.ranks_on(own.node))
        local_devices.push_back(layout.placements[rank].device);
      local_size = std::ssize(local_devices);
      num_nodes = std::ssize(layout.hosts);
    }
    c10::impl::GenericDict place(c10::StringType::get(), c10::AnyType::get());
    place.insert("launcher", launch.launcher);
    place.insert("global_rank", launch.rank);
    place.insert("world_size", launch.world_size);
    place.insert("node_rank", own.node);
    place.insert("num_nodes", num_nodes);
    place.insert("local_rank", own.local_rank);
    place.insert("local_world_size", local_size);
    place.insert("device_index", own.device == kNone ? c10::IValue() : own.device);
    const bool is_named = result_.main_host.empty() && !launch.store.addresses.empty();
    place.insert("main_address", is_named ? launch.store.addresses[0] : result_.main_host);
    place.insert("main_port", launch.store.port);
    place.insert("starts_others", launch.starts_others);
    place.insert("local_devices", local_devices);
    place.insert("store_address", result_.store_address);
    place.insert("store_prefix", result_.prefix);
    place.insert("summary", has_result() && launch.rank == 0
                                ? describe(launch, request_, layout) + settings_.remarks
                                : "");
    place.insert("warning", launch.rank == 0 ? describe_idle_gpus(launch, layout) : "");
    return place;
  }

  bool can_requeue() const { return problem_.empty() && environments::can_requeue(launch_, variables_); }

  Texts for_self_launch() const { return to_dict(self_launch_variables(checked_launch())); }
  Texts for_libraries() const { return to_dict(settings_.variables); }

  // `group` is the default process group, if there is one already.
  void start_roll_call(std::vector<std::string> uuids, const std::vector<std::int64_t>& chosen,
                       std::vector<std::int64_t> nccl_version, double timeout, double settle,
                       const std::optional<c10::intrusive_ptr<c10d::ProcessGroup>>& group) {
    if (!is_refused() && group && (*group)->getSize() != launch_.world_size) {
      throw Refusal("The job has ", launch_.world_size, " processes, but a process group of ",
                    (*group)->getSize(),
                    " exists already. Call torch.distributed.destroy_process_group() first.");
    }
    if (!is_refused() && !group && launch_.can_ask_mpi) ask_mpi_for_store(launch_, from_seconds(timeout));

    // A process that is refused still attends, to tell the others why.
    const auto launch = is_refused() ? salvage(variables_, request_) : launch_;
    if (!launch) throw Refusal(problem_);
    Report self = make_report(*launch, request_, variables_,
                              {std::move(uuids), {chosen.begin(), chosen.end()}, std::move(nccl_version)});
    if (!is_refused()) problem_ = self.problem;
    self.problem = problem_;
    const bool nobody_to_tell = launch->starts_others && launch->local_size == launch->world_size;
    if (is_refused() && nobody_to_tell) throw Refusal(problem_);

    const RendezvousOptions options{
        .launch = *launch,
        .self = std::move(self),
        .timeout = std::min(from_seconds(timeout), is_refused() ? kFarewell : Duration::max()),
        .settle = from_seconds(launch->ranks_set_by_hand && !group ? settle : 0),
        .serve = [](Socket listener, int port) { return open_store("127.0.0.1", port, listener.release()); },
        .connect = [](const std::string& address,
                      int port) { return open_store(address, port, std::nullopt); },
        .group_store = group ? connect_beside(versions::store_of(**group)) : nullptr};
    thread_.emplace().start(
        [options, shared = shared_] { shared->result = rendezvous(options, shared->progress); });
  }

  // Returns whether the roll call is over, soon enough for Python to see Ctrl-C, and what it has to report.
  std::tuple<bool, std::vector<std::string>> poll_roll_call() {
    try {
      if (!thread_.value().wait(Duration(100))) return {false, shared_->progress.check()};
      result_ = shared_->result;
      settings_ = library_settings(variables_, result_.layout, result_.interface);
      return {true, {}};
    } catch (const std::exception&) {
      if (is_refused()) throw Refusal(problem_);  // not what came of telling the others
      throw;
    }
  }

  void end_roll_call() {
    shared_->progress.abandon();
    thread_.reset();
  }

  // For the time from the roll call until the default group exists. Nothing if there is no such time.
  std::optional<c10::intrusive_ptr<Startup>> monitor_startup() const {
    if (!result_.store) return std::nullopt;
    const JobLayout& layout = result_.layout;
    std::vector<std::string> names;
    for (const Placement& each : layout.placements)
      names.push_back(Startup::name_of(std::ssize(names), layout.hosts[each.node]));
    return c10::make_intrusive<Startup>(StartupMonitor::Options{
        .rank = launch_.rank,
        .size = launch_.world_size,
        .name = names[launch_.rank],
        .present = names,
        .store_owner = layout.store_rank == kNone ? "the launcher's process" : names[layout.store_rank],
        .prefix = result_.prefix + "/",
        .connect = [store = result_.store] { return store; }});
  }

 private:
  struct Shared {
    Progress progress;
    RendezvousResult result;
  };

  bool has_result() const { return !result_.layout.hosts.empty(); }

  const Launch& checked_launch() const {
    if (!problem_.empty()) throw Refusal(problem_);
    return launch_;
  }

  const Variables variables_{};
  const Request request_;
  Launch launch_;
  std::string problem_;
  RendezvousResult result_;
  LibrarySettings settings_;
  const std::shared_ptr<Shared> shared_ =
      std::make_shared<Shared>();  // with the thread, which may outlive us
  std::optional<AbandonableThread> thread_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.def("_free_port", [] { return std::int64_t{free_port()}; });
  library.class_<Startup>("_Startup")
      .def(torch::init<c10::intrusive_ptr<c10d::ProcessGroup>, std::int64_t>())
      .def("fault", &Startup::fault)
      .def("leave", &Startup::leave);
  library.class_<Environment>("Environment")
      .def(torch::init<Texts>())
      .def("is_refused", &Environment::is_refused)
      .def("place", &Environment::place)
      .def("can_requeue", &Environment::can_requeue)
      .def("for_self_launch", &Environment::for_self_launch)
      .def("for_libraries", &Environment::for_libraries)
      .def("start_roll_call", &Environment::start_roll_call)
      .def("poll_roll_call", &Environment::poll_roll_call)
      .def("end_roll_call", &Environment::end_roll_call)
      .def("monitor_startup", &Environment::monitor_startup);
}

}  // namespace cgx::environments
