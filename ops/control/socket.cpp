#include "ops/control/socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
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

namespace cgx::control {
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

[[noreturn]] void fail(int error, const std::string& action, const Endpoint& endpoint) {
  throw std::system_error(
      error, std::generic_category(),
      "cannot " + action + " " + endpoint.address + ", port " + std::to_string(endpoint.port));
}

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses resolve(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) found = nullptr;
  return {found, freeaddrinfo};
}

std::string text_of(const sockaddr& address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::string interface_address(const std::string& name) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw std::system_error(errno, std::generic_category(), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::set<std::string> others;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const sockaddr* address = each->ifa_addr;
    if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) continue;
    if (name == each->ifa_name) return text_of(*address);
    others.insert(each->ifa_name);
  }
  std::string message = "GLOO_SOCKET_IFNAME names '" + name + "', which has no address here. Use one of:";
  for (const std::string& other : others) message += " " + other;
  throw std::invalid_argument(message);
}

}  // namespace

std::string gloo_address() {
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  if (const std::string names = interfaces != nullptr ? interfaces : ""; names.size() > 1) {
    return interface_address(names.substr(0, names.find(',')));
  }
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  const Addresses addresses = resolve(host.data(), 0, 0);
  for (const addrinfo* each = addresses.get(); each != nullptr; each = each->ai_next) {
    try {
      Socket::listen({text_of(*each->ai_addr), 0});
      return text_of(*each->ai_addr);
    } catch (const std::system_error&) {
      continue;  // not an address of this host
    }
  }
  return "127.0.0.1";
}

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) return;
  const int on = 1;
  setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  const std::scoped_lock lock(open_sockets().mutex);
  open_sockets().descriptors.insert(descriptor);
}

Socket& Socket::operator=(Socket&& other) noexcept {
  const Socket previous(std::move(*this));
  descriptor_ = std::exchange(other.descriptor_, -1);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ < 0) return;
  const std::scoped_lock lock(open_sockets().mutex);
  open_sockets().descriptors.erase(descriptor_);
  close(descriptor_);
}

Socket Socket::listen(const Endpoint& endpoint) {
  const Addresses address = resolve(endpoint.address, endpoint.port, AI_NUMERICHOST);
  if (!address) fail(EINVAL, "listen at", endpoint);
  Socket listener(socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (!listener || bind(listener.descriptor_, address->ai_addr, address->ai_addrlen) != 0 ||
      ::listen(listener.descriptor_, SOMAXCONN) != 0) {
    fail(errno, "listen at", endpoint);
  }
  return listener;
}

Socket Socket::connect(const Endpoint& endpoint, std::chrono::milliseconds timeout) {
  const Addresses address = resolve(endpoint.address, endpoint.port, AI_NUMERICHOST);
  if (!address) fail(EINVAL, "reach", endpoint);
  Socket connection(socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (!connection || (::connect(connection.descriptor_, address->ai_addr, address->ai_addrlen) != 0 &&
                      errno != EINPROGRESS)) {
    fail(errno, "reach", endpoint);
  }
  pollfd writable{connection.descriptor_, POLLOUT, 0};
  const auto ready = TEMP_FAILURE_RETRY(poll(&writable, 1, static_cast<int>(timeout.count())));
  int error = ETIMEDOUT;
  socklen_t size = sizeof error;
  if (ready > 0) getsockopt(connection.descriptor_, SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) fail(error, "reach", endpoint);
  return connection;
}

int Socket::port() const {
  sockaddr_in6 address{};  // the port is at the same place in both families
  socklen_t size = sizeof address;
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

Socket Socket::accept() const {
  const int descriptor = accept4(descriptor_, nullptr, nullptr, kSocketFlags);
  if (descriptor < 0 && (errno == EMFILE || errno == ENFILE)) {
    throw std::system_error(errno, std::generic_category(), "cannot accept a rank's call; raise `ulimit -n`");
  }
  return Socket(descriptor);
}

bool Socket::read(std::string& into, std::size_t limit) const {
  std::array<char, 16384> buffer;
  const ssize_t count = recv(descriptor_, buffer.data(), std::min(limit, buffer.size()), 0);
  if (count > 0) into.append(buffer.data(), count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

std::size_t Socket::write(std::string_view bytes) const {
  const ssize_t count = send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count >= 0) return count;
  return errno == EAGAIN || errno == EINTR ? 0 : bytes.size();
}

}  // namespace cgx::control
