// torch.classes.cgx.Environment, and torch's stores behind the roll call's interface.

#include <torch/custom_class.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "environments/member.h"
#include "environments/rendezvous.h"
#include "environments/text.h"

namespace cgx::environments {
namespace {

// How long a process that is already refused tries to tell the others.
constexpr Duration kFarewell = std::chrono::seconds(5);

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  static std::shared_ptr<Store> serve(Socket listener, int port) {
    auto options = options_for(port);
    options.isServer = true;
    options.multiTenant = true;  // so that a later init_process_group() can share the port
    options.masterListenFd = listener.release();
    return open("127.0.0.1", options);
  }

  static std::shared_ptr<Store> connect(const std::string& address, int port) {
    return open(address, options_for(port));
  }

  void set(const std::string& key, const std::string& value) override {
    guarded([&] { store_->set(key, bytes(value)); });
  }

  void append(const std::string& key, const std::string& value) override {
    guarded([&] { store_->append(key, bytes(value)); });
  }

  std::string claim(const std::string& key, const std::string& value) override {
    return guarded([&] { return text(store_->compareSet(key, {}, bytes(value))); });
  }

  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return guarded([&] { return store_->add(key, amount); });
  }

  std::optional<std::string> get(const std::string& key, Duration patience) override {
    return guarded([&]() -> std::optional<std::string> {
      try {
        if (patience.count() > 0) store_->wait({key}, patience);
      } catch (const c10::DistStoreError&) {
        // The time is up. A broken connection is another error, and would fail the check as well.
      }
      if (!store_->check({key})) return std::nullopt;
      return text(store_->get(key));
    });
  }

 private:
  using Bytes = std::vector<std::uint8_t>;
  static Bytes bytes(const std::string& text) { return {text.begin(), text.end()}; }
  static std::string text(const Bytes& bytes) { return {bytes.begin(), bytes.end()}; }

  template <typename Call>
  static std::invoke_result_t<Call> guarded(const Call& call) {
    try {
      return call();
    } catch (const std::exception& error) {
      throw StoreLost(error.what());
    }
  }

  static c10d::TCPStoreOptions options_for(int port) {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.waitWorkers = false;
    options.timeout = std::chrono::seconds(30);
    return options;
  }

  static std::shared_ptr<Store> open(const std::string& address, const c10d::TCPStoreOptions& options) {
    return guarded(
        [&] { return std::make_shared<TorchStore>(c10::make_intrusive<c10d::TCPStore>(address, options)); });
  }

  c10::intrusive_ptr<c10d::Store> store_;
};

using Numbers = c10::Dict<std::string, std::int64_t>;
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
    request.after_group = given.has("after_group");
    return request;
  } catch (const Refusal& refusal) {
    throw std::invalid_argument(refusal.what());
  }
}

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

  // Until the roll has been called, whatever the launcher leaves open is a guess.
  Numbers numbers() const {
    const Launch& launch = checked_launch();
    const int local_size = launch.local_size.value_or(std::min(request_.devices, launch.world_size));
    const int local_rank = launch.local_rank.value_or(launch.rank % local_size);
    Numbers numbers;
    numbers.insert("global_rank", launch.rank);
    numbers.insert("world_size", launch.world_size);
    numbers.insert("main_port", launch.venue.port);
    numbers.insert("starts_others", launch.starts_others ? 1 : 0);
    numbers.insert("needs_mpi", launch.can_ask_mpi ? 1 : 0);
    if (met_) {
      const Layout& layout = meeting_->roll.layout;
      const Seat& seat = layout.seats[launch.rank];
      numbers.insert("local_rank", seat.local_rank);
      numbers.insert("local_world_size", std::ssize(layout.ranks_on(seat.node)));
      numbers.insert("node_rank", seat.node);
      numbers.insert("num_nodes", std::ssize(layout.hosts));
      numbers.insert("device_index", seat.device);
    } else {
      numbers.insert("local_rank", local_rank);
      numbers.insert("local_world_size", local_size);
      numbers.insert("node_rank", launch.node_rank.value_or(launch.rank / local_size));
      numbers.insert("num_nodes",
                     launch.num_nodes.value_or((launch.world_size + local_size - 1) / local_size));
      numbers.insert("device_index", request_.device_index.value_or(kNone));
    }
    return numbers;
  }

  Texts texts() const {
    const Launch& launch = checked_launch();
    Texts texts;
    texts.insert("launcher", launch.launcher);
    texts.insert("main_address", launch.venue.addresses.empty() ? "" : launch.venue.addresses[0]);
    texts.insert("store_address", meeting_->store_address);
    texts.insert("store_prefix", meeting_->roll.prefix);
    texts.insert("summary",
                 met_ && launch.rank == 0 ? describe(launch, request_, meeting_->roll.layout) : "");
    return texts;
  }

  std::vector<std::int64_t> local_devices() const {
    const Layout& layout = meeting_->roll.layout;
    std::vector<std::int64_t> devices;
    if (!met_) return devices;
    for (const int rank : layout.ranks_on(layout.seats[launch_.rank].node))
      devices.push_back(layout.seats[rank].device);
    return devices;
  }

  bool can_requeue() const { return problem_.empty() && environments::can_requeue(launch_, variables_); }

  Texts for_self_launch() const { return to_dict(self_launch_variables(checked_launch())); }
  Texts for_interface() const { return to_dict(interface_variables(variables_, meeting_->interface)); }

  std::string offer() const { return offer_venue(checked_launch(), request_, variables_); }
  void accept(const std::string& offer) { accept_venue(launch_, offer); }

  void start_roll_call(std::vector<std::string> uuids, const std::vector<std::int64_t>& chosen,
                       double timeout, double settle,
                       const std::optional<c10::intrusive_ptr<c10d::ProcessGroup>>& group) {
    const auto launch = problem_.empty() ? launch_ : salvage(variables_, request_);
    if (!launch) throw Refusal(problem_);
    const auto duration = [](double seconds) {
      return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
    };
    Appointment appointment;
    appointment.launch = *launch;
    appointment.self =
        introduce(*launch, request_, variables_, {std::move(uuids), {chosen.begin(), chosen.end()}});
    if (problem_.empty()) problem_ = appointment.self.problem;
    const bool nobody_to_tell = launch->starts_others && launch->local_size == launch->world_size;
    if (!problem_.empty() && nobody_to_tell) throw Refusal(problem_);
    appointment.self.problem = problem_;
    appointment.timeout = problem_.empty() ? duration(timeout) : std::min(duration(timeout), kFarewell);
    appointment.settle = duration(launch->ranks_set_by_hand && !group ? settle : 0);
    appointment.stores = {TorchStore::serve, TorchStore::connect};
    // A connection of our own: a wait blocks every other user of the one that it is made on.
    if (group) appointment.group_store = std::make_shared<TorchStore>((*group)->getStore()->clone());
    task_.emplace(
        [appointment, meeting = meeting_](Task::Context& context) { *meeting = meet(appointment, context); });
  }

  // Returns whether the roll call is over, soon enough for Python to see Ctrl-C, and what it has to report.
  std::tuple<bool, std::vector<std::string>> poll_roll_call() {
    try {
      met_ = task_.value().wait(Duration(100));
    } catch (const std::exception&) {
      if (problem_.empty()) throw;
      throw Refusal(problem_);  // not what came of telling the others
    }
    return {met_, task_.value().take_log()};
  }

  void end_roll_call() { task_.reset(); }

 private:
  const Launch& checked_launch() const {
    if (!problem_.empty()) throw Refusal(problem_);
    return launch_;
  }

  const Variables variables_ = Variables::of_this_process();
  const Request request_;
  Launch launch_;
  std::string problem_;
  std::shared_ptr<Meeting> meeting_ = std::make_shared<Meeting>();  // the task's, until `met_`
  std::optional<Task> task_;
  bool met_ = false;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.def("_free_port", [] { return std::int64_t{free_port()}; });
  library.class_<Environment>("Environment")
      .def(torch::init<Texts>())
      .def("is_refused", &Environment::is_refused)
      .def("numbers", &Environment::numbers)
      .def("texts", &Environment::texts)
      .def("local_devices", &Environment::local_devices)
      .def("can_requeue", &Environment::can_requeue)
      .def("for_self_launch", &Environment::for_self_launch)
      .def("for_interface", &Environment::for_interface)
      .def("offer", &Environment::offer)
      .def("accept", &Environment::accept)
      .def("start_roll_call", &Environment::start_roll_call)
      .def("poll_roll_call", &Environment::poll_roll_call)
      .def("end_roll_call", &Environment::end_roll_call);
}

}  // namespace cgx::environments
