#include "ops/control/handshake.h"

#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <set>
#include <system_error>

#include "base/gather.h"
#include "base/log.h"
#include "base/record.h"
#include "base/variables.h"
#include "ops/codec/settings.h"
#include "ops/control/interrupts.h"
#include "ops/control/tree.h"

namespace cgx::control {
namespace {

using namespace std::chrono_literals;

// Once its introduction is in the store, a rank answers and calls within moments.
constexpr Duration kConnectTimeout = 60s;

// What a rank puts in the store for the other members.
struct Introduction {
  std::string group;
  std::string settings;
  std::string token;  // see Directory
  std::string host;
  std::string machine;
  Endpoint endpoint;

  auto fields() { return std::tie(group, settings, token, host, machine, endpoint); }
  bool is_valid() const {
    return !token.empty() && token.find_first_not_of("0123456789abcdef") == std::string::npos;
  }
};

// Every version puts this line under this key, however it goes on, so that a mixed job is told so.
std::string version_key(int rank) {
  return concat("cgx/card/", rank);
}
std::string version_line() {
  return concat("lightning-cgx protocol ", kProtocolVersion, ", packed format ", codec::kFormatVersion);
}

// The address that Gloo will use: that of GLOO_SOCKET_IFNAME, else of the host's name, else loopback.
std::string gloo_address() {
  if (const std::vector<std::string> names = Variables().list("GLOO_SOCKET_IFNAME"); !names.empty()) {
    std::vector<std::string> others;
    for (const Interface& interface : interfaces()) {
      if (interface.name == names[0]) return interface.address;
      if (std::ranges::count(others, interface.name) == 0) others.push_back(interface.name);
    }
    throw Refusal("GLOO_SOCKET_IFNAME names '", printable(names[0]),
                  "', which has no address here. Use one of: ", join(others, " "));
  }
  for (const std::string& address : resolve(host_name())) {
    try {
      Socket::listen({address, 0});
      return address;
    } catch (const std::system_error&) {
      continue;  // not an address of this host
    }
  }
  return "127.0.0.1";
}

// The group's Gloo connects to every member, and the usual soft limit is 1,024 descriptors. It is raised only
// as far as needed, since some programs close every possible descriptor when they start a child.
void make_room_for_descriptors(int members) {
  constexpr int kSpare = 256;  // for the monitor, and for the program's own files
  std::error_code unreadable;
  const auto open = std::distance(std::filesystem::directory_iterator("/proc/self/fd", unreadable), {});
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  const rlim_t wanted = std::min<rlim_t>(open + members + kSpare, limit.rlim_max);
  if (wanted <= limit.rlim_cur) return;
  limit.rlim_cur = wanted;
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Handshake {
 public:
  Handshake(Membership membership, Duration timeout, Process& process)
      : process_(process), membership_(std::move(membership)), timeout_(timeout) {}

  Connections run(Store& store, const std::string& settings) {
    const Introduction own{membership_.describe_group(), settings, random_token(), host_name(), machine_id(),
                           sockets_.listener.own_end()};
    store.set(version_key(membership_.rank), version_line());
    Gather gather(store, membership_.rank, membership_.size(), version_line() + '\n' + to_record(own));
    for (const std::string& entry : await_entries(store, gather)) read_introduction(entry);
    check_introductions();
    connect(Tree(membership_));
    gather.finish();
    store.erase(version_key(membership_.rank));
    return {std::move(membership_), std::move(sockets_), introductions_[0].token};
  }

 private:
  // A connection whose other end has yet to say hello.
  struct Unverified {
    Socket socket;
    std::optional<int> called{};  // the rank, if we made the call
    std::string hello{};
  };

  template <typename IsMissing>
  std::string describe_those(IsMissing is_missing) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < membership_.size(); ++rank) {
      if (rank != membership_.rank && is_missing(rank)) ranks.push_back(rank);
    }
    return membership_.describe(ranks);
  }

  void throw_if_hopeless() const {
    if (interrupt_count() != interrupts_) throw Refusal("interrupted by SIGINT");
    if (const auto cause = process_.check_members(membership_.global_ranks(), false))
      throw Refusal(cause->text);
  }

  std::vector<std::string> await_entries(Store& store, Gather& gather) {
    const auto absent = [&] { return describe_those([&](int rank) { return gather.is_absent(rank); }); };
    const auto stop_waiting = [](WaitForGraph* waits) { waits->stop_waiting(); };
    const std::unique_ptr<WaitForGraph, decltype(stop_waiting)> at_exit(&process_.waits());
    const Deadline deadline(timeout_);
    Reminder reminder(20s);
    std::vector<std::string> entries;
    int first_absent = 0;
    const auto is_complete = [&] {
      entries = gather.poll();
      if (!entries.empty()) return true;
      throw_if_hopeless();
      // All may have come, while rank 0 has yet to pass their entries on.
      if (const std::string ranks = reminder.is_due() ? absent() : ""; !ranks.empty())
        log_line("waiting for " + ranks + " to join " + membership_.describe_group());
      if (deadline.elapsed() < 200ms) return false;
      // An absent rank may be waiting for this one elsewhere.
      while (first_absent < membership_.size() && !gather.is_absent(first_absent)) ++first_absent;
      if (first_absent < membership_.size()) {
        check_version(first_absent, store.get(version_key(first_absent)).value_or(""));
        process_.still_waiting(membership_, first_absent, "to create " + membership_.describe_group());
      }
      return false;
    };
    if (poll_until(deadline, is_complete)) return entries;
    gather.withdraw();
    throw Refusal("the timeout of ", describe_duration(timeout_), " ran out while waiting for ", absent(),
                  ". Every rank must create the same groups in the same order");
  }

  void check_version(int rank, std::string_view entry) const {
    const std::string_view version = entry.substr(0, entry.find('\n'));
    if (version.starts_with("lightning-cgx ") && version != version_line()) {
      throw Refusal(membership_.describe(rank), " has ", printable(version), ", but this rank has ",
                    version_line(), ". Install the same version on every host");
    }
  }

  void read_introduction(std::string_view entry) {
    const auto rank = static_cast<int>(introductions_.size());
    check_version(rank, entry);
    try {
      introductions_.push_back(from_record<Introduction>(entry.substr(entry.find('\n') + 1)));
    } catch (const MalformedRecord&) {
      throw Refusal(membership_.describe(rank),
                    " has a malformed entry in the store. Check that no other job uses the same port");
    }
    membership_.members[rank].host = introductions_[rank].host;
    membership_.members[rank].machine = introductions_[rank].machine;
    sockets_.directory.entries.push_back({introductions_[rank].endpoint, introductions_[rank].token});
  }

  // Every rank sees the same introductions, so all of them refuse alike.
  void check_introductions() const {
    const Introduction& first = introductions_[0];
    const bool one_machine =
        std::ranges::all_of(introductions_, [&](const auto& each) { return each.machine == first.machine; });
    const bool all_loopback = std::ranges::all_of(
        introductions_, [](const auto& each) { return is_loopback(each.endpoint.address); });
    const bool loopback_serves = one_machine && (all_loopback || membership_.hosts().size() == 1);
    for (int rank = 0; rank < membership_.size(); ++rank) {
      const Introduction& each = introductions_[rank];
      const auto disagreement = [&](const std::string& ours, const std::string& theirs, const char* fix) {
        return Refusal("the ranks disagree:\n  ", membership_.describe(0), " has ", ours, "\n  ",
                       membership_.describe(rank), " has ", theirs, "\n", fix);
      };
      if (each.group != first.group) {
        throw disagreement(first.group, each.group,
                           "Every rank must create the same groups in the same order");
      }
      if (each.settings != first.settings) {
        throw disagreement(first.settings, each.settings, "Give all ranks the same CGX_ variables");
      }
      if (is_loopback(each.endpoint.address) && !loopback_serves) {
        throw unreachable(rank, "its address is " + each.endpoint.address);
      }
    }
  }

  Refusal unreachable(int rank, const std::string& reason) const {
    return Refusal(
        membership_.describe(rank), " cannot be reached: ", reason,
        ". Set GLOO_SOCKET_IFNAME to the interface that connects the hosts, or mend /etc/hosts if it "
        "gives the host's name a loopback address");
  }

  // Returns false while there is more to read. A stranger's connection is dropped.
  bool read_hello(Unverified& connection) {
    auto& [socket, called, hello] = connection;
    const std::size_t size = sockets_.directory.hello_size();
    if (socket.read(hello, size - hello.size()) && hello.size() < size) return false;
    const std::optional<int> rank = sockets_.directory.sender_of(hello);
    if (called && rank != called) throw Refusal(membership_.describe(*called), " did not answer");
    if (rank && (called || *rank > membership_.rank) && unheard_.erase(*rank) > 0) {
      sockets_.links[*rank] = std::move(socket);
    }
    return true;
  }

  // A hello on a branch of the tree speaks for all the ranks behind its sender. So a rank that has heard all
  // its peers knows that every member has read the entries in the store.
  void say_hellos(const Tree& tree, const std::list<Unverified>& unverified) {
    const auto greet = [&](int peer, const Socket& socket) {
      const auto comes_first = [&](int other) { return tree.passes(other, peer); };
      if (std::ranges::none_of(unheard_, comes_first) && ungreeted_.erase(peer) > 0) {
        socket.write(sockets_.directory.hello_to(peer));
      }
    };
    for (const Unverified& each : unverified) {
      if (each.called) greet(*each.called, each.socket);
    }
    for (const auto& [peer, socket] : sockets_.links) greet(peer, socket);
  }

  // All connections are served together, so a stranger that connects and says nothing holds nobody up.
  void connect(const Tree& tree) {
    const Duration timeout = std::min(timeout_, kConnectTimeout);
    const std::vector<int> peers = tree.peers();
    unheard_ = ungreeted_ = {peers.begin(), peers.end()};
    std::list<Unverified> unverified;
    for (const int rank : peers) {
      if (rank > membership_.rank) continue;
      try {
        unverified.push_back({Socket::connect(introductions_[rank].endpoint, timeout), rank});
      } catch (const std::system_error& error) {
        throw unreachable(rank, error.what());
      }
    }
    say_hellos(tree, unverified);
    for (const Deadline deadline(timeout); !unheard_.empty();) {
      throw_if_hopeless();
      if (deadline.has_passed()) {
        throw unreachable(membership_.rank, "nothing came from " + describe_those([&](int rank) {
                                              return unheard_.contains(rank);
                                            }));
      }
      std::vector<pollfd> readable = {{sockets_.listener.descriptor(), POLLIN, 0}};
      for (const Unverified& each : unverified) readable.push_back({each.socket.descriptor(), POLLIN, 0});
      poll(readable.data(), readable.size(), 100);
      if (Socket socket = sockets_.listener.accept()) unverified.push_back({std::move(socket)});
      unverified.remove_if([this](Unverified& each) { return read_hello(each); });
      say_hellos(tree, unverified);
    }
  }

  Process& process_;
  Membership membership_;
  const Duration timeout_;
  const unsigned interrupts_ = interrupt_count();
  Sockets sockets_{.listener = Socket::listen({gloo_address(), 0}), .directory = {membership_.rank}};
  std::vector<Introduction> introductions_;
  std::set<int> unheard_;  // both hold peers in the tree
  std::set<int> ungreeted_;
};

}  // namespace

Connections connect_members(Store& store, Membership membership, const std::string& settings,
                            Duration timeout, Process& process) {
  make_room_for_descriptors(membership.size());
  return Handshake(std::move(membership), timeout, process).run(store, settings);
}

}  // namespace cgx::control
