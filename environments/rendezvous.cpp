#include "environments/rendezvous.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <system_error>

#include "base/record.h"
#include "ops/transport/mpi/mpi.h"

namespace cgx::environments {
namespace {

using namespace std::chrono_literals;

constexpr const char* kJobKey = "cgx/job";

// How long something that accepts a connection may take to answer as a store. A process that wanted the port
// itself already knows that something is amiss. The others allow for a slow name server, which torch
// consults.
constexpr Duration kRivalTimeout = 5s;
constexpr Duration kGuestTimeout = 30s;

constexpr int kMostSilentRefusals = 18;  // which take about two seconds

constexpr std::size_t kHostsAtATime = 8;

// The ports at which this process has met its job, each with the store if it is served from here.
class History {
 public:
  static History& instance() {
    static auto* const history = new History;  // never destroyed: groups use its stores until the exit
    return *history;
  }

  bool has(const Launch& launch) {
    const std::lock_guard lock(mutex_);
    return servers_.contains(key(launch));
  }

  bool serves_any() {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(
        servers_, [](const auto& entry) { return entry.second && entry.first.starts_with(process()); });
  }

  void add(const Launch& launch, std::shared_ptr<Store> server) {
    const std::lock_guard lock(mutex_);
    servers_.emplace(key(launch), std::move(server));
  }

 private:
  // A forked child inherits the entries, but not the threads that serve them.
  static std::string process() { return concat(getpid(), " "); }
  static std::string key(const Launch& launch) {
    return concat(process(), launch.store.port, " ", launch.job);
  }

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Store>> servers_;
};

std::string describe_job(const std::string& job) {
  return job.empty() ? "a job whose ranks were set by hand" : printable(job, 200);
}

// IPv4 comes first: hosts that chose different families could not reach each other.
std::vector<std::string> addresses_of(const std::vector<std::string>& hosts) {
  std::vector<std::string> addresses;
  for (const std::string& host : hosts) {
    std::vector<std::string> found = resolve(host);
    std::stable_partition(found.begin(), found.end(),
                          [](const auto& address) { return address.find(':') == std::string::npos; });
    addresses.insert(addresses.end(), found.begin(), found.end());
  }
  return addresses;
}

// Empty unless the address is this host's.
std::string interface_with(const std::string& address) {
  for (const Interface& interface : interfaces()) {
    if (interface.is_up && interface.address == address) return interface.name;
  }
  return "";
}

// Connects and hangs up. Returns what went wrong, if anything.
std::error_code knock(const std::string& address, int port) {
  try {
    Socket::connect({address, port}, 3s);
    return {};
  } catch (const std::system_error& error) {
    return error.code();
  }
}

class Rendezvous {
 public:
  Rendezvous(RendezvousOptions options, Progress& progress)
      : options_(std::move(options)), progress_(progress) {}

  RendezvousResult run() {
    if (options_.group_store) return meet_in_group();
    if (endpoint_.addresses.empty()) {
      throw Refusal(who_, " cannot tell where the job meets: the launcher (", launch_.launcher,
                    ") names no main host. Export MASTER_ADDR, the name of rank 0's host, to every "
                    "process, or pass CgxEnvironment(main_address=...).");
    }
    const bool met_before = History::instance().has(launch_);
    may_serve_ =
        !met_before && !endpoint_.served_by_launcher && (launch_.rank == 0 || launch_.local_rank == 0);
    const std::string address = find_store();
    const auto store = enter(address);

    note_own_address(address);
    RollCallResult roll = call(*store, met_before || endpoint_.served_by_launcher);
    History::instance().add(launch_, server_);
    auto interface = choose_interface(roll.layout);
    std::string main_host = endpoint_.other_hosts.empty() ? "" : roll.layout.hosts.at(0);
    return {std::move(roll), address, std::move(interface), std::move(main_host), store};
  }

 private:
  // Somebody else's group may need no interface of Gloo's, while a cgx group beside it does.
  RendezvousResult meet_in_group() {
    if (const auto addresses = addresses_of(endpoint_.addresses); !addresses.empty())
      note_own_address(addresses[0]);
    RollCallResult roll = call(*options_.group_store, true);
    auto interface = roll.layout.outside_address.empty() ? "" : choose_interface(roll.layout);
    return {std::move(roll), "", std::move(interface)};
  }

  void note_own_address(const std::string& main_address) {
    const auto own_address = route_to(main_address).value_or("");
    if (!is_loopback(own_address)) self_.address = own_address;
  }

  const std::string& main_host() const { return main_host_.empty() ? endpoint_.addresses[0] : main_host_; }

  std::string place() const {
    const auto& host = main_host();
    return concat(host.find(':') == std::string::npos ? host : "[" + host + "]", ":", endpoint_.port);
  }

  // Returns an address at which something accepts connections.
  std::string find_store() {
    Reminder reminder(5s);
    std::string found;
    const auto is_found = [&] {
      std::vector<std::string> addresses = addresses_of(endpoint_.addresses);
      const auto is_own = [](const auto& address) {
        return is_loopback(address) || !interface_with(address).empty();
      };
      const bool is_here = endpoint_.on_main_host.value_or(std::ranges::any_of(addresses, is_own));
      if (is_here && addresses.empty()) addresses = {"127.0.0.1"};
      // Rank 0 also serves an address that is not its own, which may be a container's outside or a service's.
      if (may_serve_ && (is_here || (launch_.rank == 0 && !endpoint_.on_main_host)))
        serve(is_here, addresses);

      std::string obstacle = "the name does not resolve";
      for (const auto& address : addresses) {
        found = address;
        const std::error_code error = knock(found, endpoint_.port);
        if (!error) return true;
        obstacle = concat(address, ": ", error.message());
      }
      found = look_on_other_hosts();
      if (!found.empty()) return true;
      found = endpoint_.stand_in;
      if (addresses.empty() && !knock(found, endpoint_.port)) return true;
      if (deadline_.has_passed()) throw nobody_answers(obstacle, is_here);
      if (reminder.is_due() && launch_.local_rank <= 0) {
        progress_.log(concat("Rank ", launch_.rank, " is waiting for the main host at ", place(), " (",
                             obstacle, ")."));
      }
      return false;
    };
    progress_.poll(Deadline(Duration::max()), is_found, {2, 10ms, 200ms});
    return found;
  }

  // Returns an address, or nothing. Tries only a few hosts at each call, so that the ranks of a large job do
  // not flood the name server.
  std::string look_on_other_hosts() {
    const std::vector<std::string>& hosts = endpoint_.other_hosts;
    if (hosts.empty()) return "";
    if (launch_.rank == 0) {
      main_host_ = self_.host;
      return "127.0.0.1";
    }
    for (std::size_t tried = 0; tried < std::min(hosts.size(), kHostsAtATime); ++tried) {
      const std::string& host = hosts[hosts_tried_++ % hosts.size()];
      const std::vector<std::string> addresses = addresses_of({host});
      if (addresses.empty() || knock(addresses[0], endpoint_.port)) continue;
      main_host_ = host;
      return addresses[0];
    }
    return "";
  }

  Refusal nobody_answers(const std::string& obstacle, bool is_here) const {
    const auto* const cause =
        launch_.rank == 0 && !is_here
            ? "No process of the job runs on that host, or it cannot be reached."
            : "Either rank 0 never started, or it has left (see its output), or it cannot be "
              "reached at that address.";
    return Refusal(who_, " found no roll call at ", place(),
                   endpoint_.other_hosts.empty() ? "" : ", or on the job's other hosts,", " in ",
                   describe_duration(options_.timeout), " (", obstacle, "). ", cause,
                   " Check MASTER_ADDR, MASTER_PORT and the firewall. ", launch_.advice,
                   launch_.advice.empty() ? "" : " ", "To wait longer, pass CgxEnvironment(timeout=...).");
  }

  void serve(bool is_here, const std::vector<std::string>& addresses) {
    may_serve_ = false;
    try {
      const int port = endpoint_.port;
      server_ = options_.serve(endpoint_.loopback_only ? Socket::listen({"127.0.0.1", port})
                                                       : Socket::listen_on_all_addresses(port),
                               port);
      server_->set(kJobKey, launch_.job + "\n");
    } catch (const std::system_error& error) {
      if (!is_here) return;
      // The holder may be a process of this job that claims the same place, which the roll call will then
      // name.
      if (error.code() == std::errc::address_in_use) {
        lost_port_ = !knock("127.0.0.1", endpoint_.port) || !knock(addresses[0], endpoint_.port);
        // Linux may refuse both of two processes that begin to listen at the same moment.
        may_serve_ = !lost_port_ && ++silent_refusals_ < kMostSilentRefusals;
        if (lost_port_ || may_serve_) return;
      }
      throw Refusal("Rank ", launch_.rank, " cannot listen on port ", endpoint_.port, " of ", self_.host,
                    ": ", error.code().message(), ". Set MASTER_PORT to a free port.");
    }
  }

  // Connects, and makes sure that the store is this job's.
  std::shared_ptr<Store> enter(const std::string& address) {
    const auto held =
        concat("Port ", endpoint_.port, " of ", main_host(), " is in use by something other than ",
               "this job's roll call, so rank ", launch_.rank, " on ", self_.host,
               " cannot join. End that program, or set MASTER_PORT to a free port.");
    const auto timeout =
        std::min(lost_port_ ? kRivalTimeout : kGuestTimeout, std::max<Duration>(deadline_.left(), 3s));
    progress_.expect(timeout, held);
    try {
      auto store = options_.connect(address, endpoint_.port);
      if (endpoint_.served_by_launcher) return store;
      std::string job;
      progress_.poll(Deadline(Duration::max()),
                     [&] { return !(job = store->get(kJobKey).value_or("")).empty(); });
      if (job == launch_.job + "\n") return store;
      throw Refusal(who_, " was turned away: port ", endpoint_.port, " of ", main_host(),
                    " is in use by another job (", describe_job(std::string(trim(job))), "; this is ",
                    describe_job(launch_.job), "). Give each job its own MASTER_PORT, or leave it unset.");
    } catch (const StoreLost&) {
      throw Refusal(held);
    }
  }

  RollCallResult call(Store& store, bool store_is_reused) {
    const auto where = options_.group_store ? "of the process group" : "at " + place();
    const auto whose =
        endpoint_.served_by_launcher ? "The launcher" : "The first process there, as a rule rank 0,";
    const auto lost = [&, where](std::string_view how) {
      return concat(who_, " lost the roll call's store ", where, ". ", whose, how, "; see its output.");
    };
    progress_.expect(deadline_.left() + kFrozenStoreMargin, lost(" is frozen or cut off"));
    self_.serves_store = server_ || (store_is_reused && History::instance().serves_any());
    try {
      return call_roll(
          store, self_,
          {deadline_, options_.settle, store_is_reused, self_.serves_store, launch_.hosts, launch_.advice},
          progress_);
    } catch (const StoreLost&) {
      throw Refusal(lost(" has ended"));
    }
  }

  // Gloo's own choice is whatever the host's name resolves to, which on Debian is the useless 127.0.1.1.
  std::string choose_interface(const JobLayout& layout) const {
    std::optional<std::string> address = self_.address;
    if (address->empty())
      address = layout.outside_address.empty() ? "127.0.0.1" : route_to(layout.outside_address);
    return interface_with(address.value_or(""));
  }

  RendezvousOptions options_;
  Progress& progress_;
  const Launch& launch_ = options_.launch;
  const StoreEndpoint& endpoint_ = launch_.store;
  Report& self_ = options_.self;
  const std::string who_ = concat("Rank ", launch_.rank, " on ", self_.host);
  const Deadline deadline_{options_.timeout};
  std::shared_ptr<Store> server_;
  std::string main_host_;  // if it is one of the endpoint's other hosts
  std::size_t hosts_tried_ = 0;
  bool may_serve_ = false;
  int silent_refusals_ = 0;  // of the port, while nobody answered there
  bool lost_port_ = false;
};

// Rank 0's word on where the store will be.
struct StoreOffer {
  std::string token;  // tells the job apart from others
  int port = 0;
  std::vector<std::string> hosts{};

  auto fields() { return std::tie(token, port, hosts); }
};

StoreOffer offer_store(const StoreEndpoint& store) {
  StoreOffer offer{random_token(), store.port_is_given ? store.port : free_port()};
  if (host_name() != "localhost") offer.hosts.push_back(host_name());
  for (const auto& [name, address, is_up] : interfaces()) {  // in case the name is known only here
    if (is_up && !is_loopback(address) && !address.starts_with("fe80:")) offer.hosts.push_back(address);
  }
  return offer;
}

}  // namespace

RendezvousResult rendezvous(RendezvousOptions options, Progress& progress) {
  if (options.launch.world_size == 1) return {{arrange({options.self}), ""}};
  return Rendezvous(std::move(options), progress).run();
}

void ask_mpi_for_store(Launch& launch, Duration timeout) {
  StoreOffer offer;
  try {
    const std::string own = launch.rank == 0 ? to_record(offer_store(launch.store)) : "";
    offer = from_record<StoreOffer>(
        transport::load_mpi().broadcast(own, launch.rank, launch.world_size, timeout));
  } catch (const std::runtime_error& error) {
    throw Refusal(
        launch.store.problem, launch.store.problem.empty() ? "" : " ", "The launcher (", launch.launcher,
        ") names no main host, and MPI cannot tell it. Export MASTER_ADDR, the name of rank 0's host, "
        "to every process (Open MPI: `mpirun -x`). MPI's reason: ",
        error.what());
  }
  if (offer.hosts.empty())
    throw Refusal("Rank 0 has no address that other hosts could reach. Export MASTER_ADDR.");
  launch.job += " " + offer.token;
  launch.store.addresses = offer.hosts;
  launch.store.port = offer.port;
  launch.store.on_main_host = launch.rank == 0;
}

int free_port() {
  return Socket::listen_on_all_addresses(0).own_end().port;
}

}  // namespace cgx::environments
