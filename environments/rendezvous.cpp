#include "environments/rendezvous.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <random>
#include <system_error>

#include "environments/text.h"

namespace cgx::environments {
namespace {

using namespace std::chrono_literals;

constexpr const char* kJobKey = "cgx/job";

// How long something that accepts a connection may take to answer as a store. A process that wanted the port
// itself already knows that something is amiss. The others allow for a slow name server, which torch
// consults.
constexpr Duration kRivalPatience = 5s;
constexpr Duration kGuestPatience = 30s;

// Covers the roll call's own waits after its deadline.
constexpr Duration kFrozenStoreMargin = 5s;

// The venues at which this process has met its job, each with the store if it is served from here.
class History {
 public:
  static History& instance() {
    static auto* const history =
        new History;  // never destroyed: a process group may use the store until exit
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
  static std::string process() { return join(getpid(), " "); }
  static std::string key(const Launch& launch) { return join(process(), launch.venue.port, " ", launch.job); }

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Store>> servers_;
};

std::string describe_job(const std::string& job) {
  return job.empty() ? "a job whose ranks were set by hand" : printable(job, 200);
}

class Rendezvous {
 public:
  Rendezvous(Appointment appointment, Task::Context& context)
      : appointment_(std::move(appointment)), context_(context) {}

  Meeting run() {
    if (appointment_.group_store) return {call(*appointment_.group_store, true), "", ""};
    if (venue_.addresses.empty()) {
      throw Refusal("Rank ", launch_.rank, " on ", self_.host,
                    " cannot tell where the job meets: the launcher (", launch_.launcher,
                    ") names no main host. Export MASTER_ADDR, the name of rank 0's host, to every "
                    "process, or pass CgxEnvironment(main_address=...).");
    }
    const bool met_before = History::instance().has(launch_);
    may_serve_ = !met_before && !venue_.served_by_launcher && (launch_.rank == 0 || launch_.local_rank == 0);
    const std::string address = find_store();
    const auto store = enter(address);

    const auto own_address = route_to(address).value_or("");
    if (!is_loopback(own_address)) self_.address = own_address;
    Roll roll = call(*store, met_before || venue_.served_by_launcher);
    History::instance().add(launch_, server_);
    auto interface = choose_interface(roll.layout);
    return {std::move(roll), address, std::move(interface)};
  }

 private:
  std::string place() const {
    const auto& host = venue_.addresses[0];
    return join(host.find(':') == std::string::npos ? host : "[" + host + "]", ":", venue_.port);
  }

  Duration time_left() const { return std::max(std::chrono::ceil<Duration>(deadline_ - Clock::now()), 0ms); }

  // Returns an address at which something accepts connections.
  std::string find_store() {
    Reminder reminder;
    for (Duration pause = 10ms;; pause = std::min<Duration>(pause * 3 / 2, 200ms)) {
      std::vector<std::string> addresses;
      for (const auto& host : venue_.addresses) {
        for (auto& address : resolve(host)) addresses.push_back(std::move(address));
      }
      const bool is_here = venue_.on_main_host.value_or(std::ranges::any_of(addresses, is_own));
      if (is_here && addresses.empty()) addresses = {"127.0.0.1"};
      // Rank 0 also serves an address that is not its own, which may be a container's outside or a service's.
      if (may_serve_ && (is_here || (launch_.rank == 0 && !venue_.on_main_host))) serve(is_here);

      std::string obstacle = "the name does not resolve";
      for (const auto& address : addresses) {
        const int error = knock(address, venue_.port);
        if (error == 0) return address;
        obstacle = join(address, ": ", std::generic_category().message(error));
      }
      if (addresses.empty() && knock(venue_.stand_in, venue_.port) == 0) return venue_.stand_in;
      if (Clock::now() >= deadline_) throw nobody_answers(obstacle, is_here);
      if (reminder.is_due() && launch_.local_rank <= 0) {
        context_.log(
            join("Rank ", launch_.rank, " is waiting for the main host at ", place(), " (", obstacle, ")."));
      }
      context_.sleep(pause);
    }
  }

  Refusal nobody_answers(const std::string& obstacle, bool is_here) const {
    const auto* const cause =
        launch_.rank == 0 && !is_here
            ? "No process of the job runs on that host, or it cannot be reached."
            : "Either rank 0 never started, or it has left (see its output), or it cannot be "
              "reached at that address.";
    return Refusal("Rank ", launch_.rank, " on ", self_.host, " found no roll call at ", place(), " in ",
                   describe(appointment_.timeout), " (", obstacle, "). ", cause,
                   " Check MASTER_ADDR, MASTER_PORT and the firewall. ", launch_.advice,
                   launch_.advice.empty() ? "" : " ", "To wait longer, pass CgxEnvironment(timeout=...).");
  }

  void serve(bool is_here) {
    may_serve_ = false;
    try {
      server_ = appointment_.stores.serve(listen_on(venue_.port, venue_.loopback_only), venue_.port);
      server_->set(kJobKey, launch_.job + "\n");
    } catch (const std::system_error& error) {
      if (!is_here) return;
      // The holder may be a process of this job that claims the same place, which the roll call will then
      // name.
      lost_port_ = true;
      const bool answers = knock("127.0.0.1", venue_.port) == 0 || knock(host_address(), venue_.port) == 0;
      if (error.code() == std::errc::address_in_use && answers) return;
      throw Refusal("Rank ", launch_.rank, " cannot listen on port ", venue_.port, " of ", self_.host, ": ",
                    error.code().message(), ". Set MASTER_PORT to a free port.");
    }
  }

  std::string host_address() const {
    const auto addresses = resolve(venue_.addresses[0]);
    return addresses.empty() ? "127.0.0.1" : addresses[0];
  }

  // Connects, and makes sure that the store is this job's.
  std::shared_ptr<Store> enter(const std::string& address) {
    const auto held =
        join("Port ", venue_.port, " of ", venue_.addresses[0], " is in use by something other than ",
             "this job's roll call, so rank ", launch_.rank, " on ", self_.host,
             " cannot join. End that program, or set MASTER_PORT to a free port.");
    const auto patience =
        std::min(lost_port_ ? kRivalPatience : kGuestPatience, std::max<Duration>(time_left(), 3s));
    context_.fail_after(patience, held);
    try {
      auto store = appointment_.stores.connect(address, venue_.port);
      if (venue_.served_by_launcher) return store;
      std::optional<std::string> job;
      while (!(job = store->get(kJobKey, 0s))) context_.sleep(20ms);
      if (*job == launch_.job + "\n") return store;
      throw Refusal("Rank ", launch_.rank, " on ", self_.host, " was turned away: port ", venue_.port, " of ",
                    venue_.addresses[0], " is in use by another job (", describe_job(std::string(trim(*job))),
                    "; this is ", describe_job(launch_.job),
                    "). Give each job its own MASTER_PORT, or leave it unset.");
    } catch (const StoreLost&) {
      throw Refusal(held);
    }
  }

  Roll call(Store& store, bool store_is_reused) {
    const auto where = appointment_.group_store ? "of the process group" : "at " + place();
    const auto whose =
        venue_.served_by_launcher ? "The launcher" : "The first process there, as a rule rank 0,";
    const auto lost = [&, where](std::string_view how) {
      return join("Rank ", launch_.rank, " on ", self_.host, " lost the roll call's store ", where, ". ",
                  whose, how, "; see its output.");
    };
    const auto frozen = lost(" is frozen or cut off");
    context_.fail_after(time_left() + kFrozenStoreMargin, frozen);

    RollCallOptions options;
    options.deadline = deadline_;
    options.timeout = appointment_.timeout;
    options.settle = appointment_.settle;
    options.store_is_reused = store_is_reused;
    options.serves_store = server_ || (store_is_reused && History::instance().serves_any());
    options.hosts = launch_.hosts;
    options.advice = launch_.advice;
    options.log = [&](const std::string& line) { context_.log(line); };
    options.sleep = [&](Duration duration) { context_.sleep(duration); };
    options.expect = [&](Duration duration) { context_.fail_after(duration + kFrozenStoreMargin, frozen); };
    try {
      return call_roll(store, self_, options);
    } catch (const StoreLost&) {
      throw Refusal(lost(" has ended"));
    }
  }

  // Gloo's own choice is whatever the host's name resolves to, which on Debian is the useless 127.0.1.1.
  std::string choose_interface(const Layout& layout) const {
    std::optional<std::string> address = self_.address;
    if (address->empty())
      address = layout.outside_address.empty() ? "127.0.0.1" : route_to(layout.outside_address);
    return interface_with(address.value_or("")).value_or("");
  }

  Appointment appointment_;
  Task::Context& context_;
  const Launch& launch_ = appointment_.launch;
  const Venue& venue_ = launch_.venue;
  Member& self_ = appointment_.self;
  const Clock::time_point deadline_ = Clock::now() + appointment_.timeout;
  std::shared_ptr<Store> server_;
  bool may_serve_ = false;
  bool lost_port_ = false;
};

}  // namespace

Meeting meet(Appointment appointment, Task::Context& context) {
  if (appointment.launch.world_size == 1) return {{arrange({appointment.self}), ""}, "", ""};
  return Rendezvous(std::move(appointment), context).run();
}

std::string offer_venue(const Launch& launch, const Request& request, const Variables& variables) {
  const bool port_is_given = request.main_port || variables.has("MASTER_PORT");
  auto offer = join(random_token(), " ", port_is_given ? launch.venue.port : free_port());
  if (const auto name = host_name(); name != "localhost") offer += " " + name;
  for (const auto& address : own_addresses()) offer += " " + address;  // in case the name is known only here
  return offer;
}

void accept_venue(Launch& launch, const std::string& offer) {
  const auto words = split(offer, " ");
  if (words.size() < 3)
    throw Refusal("Rank 0 has no address that other hosts could reach. Export MASTER_ADDR.");
  launch.job += " " + printable(words[0]);
  launch.venue.port = parse_integer("Rank 0's port", words[1], 1, kMaxPort);
  launch.venue.on_main_host = launch.rank == 0;
  for (std::size_t index = 2; index < words.size(); ++index) {
    launch.venue.addresses.push_back(parse_address("Rank 0's address", words[index]).host);
  }
}

Variables::Map interface_variables(const Variables& variables, const std::string& interface) {
  Variables::Map chosen;
  if (interface.empty() || variables.has("GLOO_SOCKET_IFNAME")) return chosen;
  chosen["GLOO_SOCKET_IFNAME"] = interface;
  // NCCL rightly prefers InfiniBand. Without that it takes any interface, be it a bridge to nowhere.
  const auto settings = read_file("/etc/nccl.conf") + variables.file("NCCL_CONF_FILE") +
                        read_file(variables.text("HOME").value_or("") + "/.nccl.conf");
  const bool is_set =
      variables.has("NCCL_SOCKET_IFNAME") || settings.find("NCCL_SOCKET_IFNAME") != std::string::npos;
  if (!is_set && interface != "lo" && !has_infiniband_interface())
    chosen["NCCL_SOCKET_IFNAME"] = "=" + interface;
  return chosen;
}

std::string random_token() {
  std::random_device source;
  return join(std::hex, source(), source());
}

}  // namespace cgx::environments
