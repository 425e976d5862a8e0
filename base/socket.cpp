#include "base/socket.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <memory>
#include <mutex>
#include <set>
#include <system_error>

#include "base/text.h"
#include "base/variables.h"

namespace cgx {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct OpenSockets {
  std::mutex mutex;
  std::set<int> descriptors;
};

OpenSockets& open_sockets() {
  static OpenSockets* const sockets = [] {
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                   [] {
                     // The numbers stay taken, as the child still has the objects that will close them.
                     const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
                     for (const int socket : open_sockets().descriptors) dup3(nothing, socket, O_CLOEXEC);
                     close(nothing);
                     open_sockets().mutex.unlock();
                   });
    return new OpenSockets;
  }();
  return *sockets;
}

[[noreturn]] void fail(int error, std::string_view action, const Endpoint& endpoint) {
  throw std::system_error(error, std::generic_category(),
                          concat("cannot ", action, " ", endpoint.address, ", port ", endpoint.port));
}

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList look_up(const std::string& host, int port, int flags = AI_NUMERICHOST) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) found = nullptr;
  return {found, freeaddrinfo};
}

std::string text_of(const sockaddr& address) {
  std::array<char, NI_MAXHOST> buffer{};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(&address, size, buffer.data(), buffer.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string text = buffer.data();
  const bool is_mapped_ipv4 = text.starts_with("::ffff:") && text.find('.') != std::string::npos;
  return is_mapped_ipv4 ? text.substr(7) : text;
}

void set_option(int descriptor, int level, int option, int value) {
  setsockopt(descriptor, level, option, &value, sizeof value);
}

}  // namespace

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) return;
  set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  const std::scoped_lock lock(open_sockets().mutex);
  open_sockets().descriptors.insert(descriptor);
}

Socket& Socket::operator=(Socket&& other) noexcept {
  const Socket previous(std::move(*this));
  descriptor_ = std::exchange(other.descriptor_, -1);
  error_ = other.error_;
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(release());
}

int Socket::release() {
  const std::scoped_lock lock(open_sockets().mutex);
  open_sockets().descriptors.erase(descriptor_);
  return std::exchange(descriptor_, -1);
}

Socket Socket::listen(const Endpoint& endpoint) {
  const AddressList address = look_up(endpoint.address, endpoint.port);
  if (!address) fail(EINVAL, "listen at", endpoint);
  Socket listener(socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (!listener) fail(errno, "listen at", endpoint);
  if (endpoint.port != 0) set_option(listener.descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address->ai_family == AF_INET6) set_option(listener.descriptor_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.descriptor_, address->ai_addr, address->ai_addrlen) != 0 ||
      ::listen(listener.descriptor_, SOMAXCONN) != 0) {
    fail(errno, "listen at", endpoint);
  }
  return listener;
}

Socket Socket::listen_on_all_addresses(int port) {
  try {
    return listen({"::", port});
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::address_in_use) throw;
    return listen({"0.0.0.0", port});  // a host without IPv6
  }
}

// The kernel may give this socket the very port that it calls, if nobody listens there yet. It then connects
// to itself, which is no answer, and it must not keep the listener from binding that port.
Socket Socket::dial(const Endpoint& endpoint) {
  const AddressList address = look_up(endpoint.address, endpoint.port);
  if (!address) fail(EINVAL, "reach", endpoint);
  Socket connection(socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (!connection) fail(errno, "reach", endpoint);
  set_option(connection.descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
  if (::connect(connection.descriptor_, address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) {
    fail(errno, "reach", endpoint);
  }
  return connection;
}

Socket Socket::connect(const Endpoint& endpoint, Duration timeout) {
  Socket connection = dial(endpoint);
  pollfd writable{connection.descriptor_, POLLOUT, 0};
  const auto ready = TEMP_FAILURE_RETRY(poll(&writable, 1, static_cast<int>(timeout.count())));
  int error = ETIMEDOUT;
  socklen_t size = sizeof error;
  if (ready > 0) getsockopt(connection.descriptor_, SOL_SOCKET, SO_ERROR, &error, &size);
  if (error == 0 && connection.own_end() == endpoint) error = ECONNREFUSED;
  if (error != 0) fail(error, "reach", endpoint);
  return connection;
}

Endpoint Socket::own_end() const {
  sockaddr_in6 storage{};  // an IPv4 address fits, with its port in the same place
  socklen_t size = sizeof storage;
  auto& address = reinterpret_cast<sockaddr&>(storage);
  getsockname(descriptor_, &address, &size);
  return {text_of(address), ntohs(storage.sin6_port)};
}

Socket Socket::accept() const {
  const int descriptor = accept4(descriptor_, nullptr, nullptr, kSocketFlags);
  if (descriptor < 0 && (errno == EMFILE || errno == ENFILE)) {
    throw std::system_error(errno, std::generic_category(), "cannot accept a rank's call; raise `ulimit -n`");
  }
  return Socket(descriptor);
}

bool Socket::read(std::string& into, std::size_t limit) const {
  std::array<char, 65536> buffer;
  const ssize_t count = recv(descriptor_, buffer.data(), std::min(limit, buffer.size()), 0);
  if (count > 0) into.append(buffer.data(), count);
  if (count >= 0) return count > 0;
  if (errno == EAGAIN || errno == EINTR) return true;
  if (error_ == 0) error_ = errno;
  return false;
}

std::size_t Socket::write(std::string_view bytes) const {
  const ssize_t count = send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count >= 0) return count;
  if (errno == EAGAIN || errno == EINTR) return 0;
  if (error_ == 0) error_ = errno;
  return bytes.size();
}

bool Socket::is_delivered() const {
  int unacknowledged = 0;
  return ioctl(descriptor_, SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
}

void Socket::never_time_out() const {
  constexpr Duration kNearlyTheLongest = std::chrono::days(20);
  set_option(descriptor_, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(kNearlyTheLongest.count()));
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return printable(name.data(), HOST_NAME_MAX);
}

std::string machine_id() {
  return std::string(trim(read_file("/proc/sys/kernel/random/boot_id")));
}

std::vector<std::string> resolve(const std::string& host) {
  const AddressList found = look_up(host, 0, 0);
  std::vector<std::string> addresses;
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    addresses.push_back(text_of(*each->ai_addr));
  }
  return addresses;
}

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

std::optional<std::string> route_to(const std::string& address) {
  const AddressList target = look_up(address, 1);
  const Socket probe(target ? socket(target->ai_family, SOCK_DGRAM | kSocketFlags, 0) : -1);
  if (!probe || connect(probe.descriptor(), target->ai_addr, target->ai_addrlen) != 0) return std::nullopt;
  return probe.own_end().address;
}

std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const sockaddr* address = each->ifa_addr;
    if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) continue;
    found.push_back({each->ifa_name, text_of(*address), (each->ifa_flags & IFF_UP) != 0});
  }
  return found;
}

}  // namespace cgx
