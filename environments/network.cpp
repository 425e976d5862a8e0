#include "environments/network.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <system_error>
#include <utility>

namespace cgx::environments {
namespace {

constexpr int kKnockMilliseconds = 3000;

using AddressInfo = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressInfo look_up(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) found = nullptr;
  return {found, freeaddrinfo};
}

std::string number_of(const sockaddr* address) {
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string number = text.data();
  const bool is_mapped_ipv4 = number.starts_with("::ffff:") && number.find('.') != std::string::npos;
  return is_mapped_ipv4 ? number.substr(7) : number;
}

std::pair<std::string, int> own_end(const Socket& socket) {
  sockaddr_in6 storage{};  // an IPv4 address fits, with its port in the same place
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (getsockname(socket.get(), address, &size) != 0) throw std::system_error(errno, std::generic_category());
  return {number_of(address), ntohs(storage.sin6_port)};
}

struct Interface {
  std::string name;
  std::string address;
};

std::vector<Interface> interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const auto family = entry->ifa_addr->sa_family;
    if (family == AF_INET || family == AF_INET6)
      found.push_back({entry->ifa_name, number_of(entry->ifa_addr)});
  }
  return found;
}

Socket listen_at(const std::string& address, int port) {
  const auto info = look_up(address, port, AI_NUMERICHOST);
  Socket socket(info ? ::socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1);
  if (!socket) throw std::system_error(info ? errno : EAFNOSUPPORT, std::generic_category());
  const int on = 1;
  const int off = 0;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (info->ai_family == AF_INET6) setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (bind(socket.get(), info->ai_addr, info->ai_addrlen) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return socket;
}

}  // namespace

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

int Socket::release() {
  return std::exchange(descriptor_, -1);
}

Socket listen_on(int port, bool loopback_only) {
  if (loopback_only) return listen_at("127.0.0.1", port);
  try {
    return listen_at("::", port);
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::address_in_use) throw;
    return listen_at("0.0.0.0", port);  // a host without IPv6
  }
}

int free_port() {
  return own_end(listen_on(0, false)).second;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> resolve(const std::string& host) {
  const auto info = look_up(host, 0, 0);
  std::vector<std::string> addresses;
  for (const addrinfo* entry = info.get(); entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(number_of(entry->ai_addr));
  }
  // IPv4 first: hosts that chose different families could not reach each other.
  std::stable_partition(addresses.begin(), addresses.end(),
                        [](const auto& address) { return address.find(':') == std::string::npos; });
  return addresses;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

bool is_own(const std::string& address) {
  return is_loopback(address) || interface_with(address).has_value();
}

std::vector<std::string> own_addresses() {
  std::vector<std::string> addresses;
  for (const auto& [name, address] : interfaces()) {
    if (!is_loopback(address) && !address.starts_with("fe80:")) addresses.push_back(address);
  }
  return addresses;
}

int knock(const std::string& address, int port) {
  const auto info = look_up(address, port, AI_NUMERICHOST);
  if (!info) return EINVAL;
  const Socket socket(::socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) return errno;
  // Lest this socket's own port, if the kernel happens to pick the store's, keep the store from binding it.
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (connect(socket.get(), info->ai_addr, info->ai_addrlen) != 0 && errno != EINPROGRESS) return errno;
  pollfd event{socket.get(), POLLOUT, 0};
  if (poll(&event, 1, kKnockMilliseconds) != 1) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  const bool met_itself = error == 0 && own_end(socket) == std::pair(address, port);
  return met_itself ? ECONNREFUSED : error;
}

std::optional<std::string> route_to(const std::string& address) {
  const auto info = look_up(address, 1, AI_NUMERICHOST);
  const Socket socket(info ? ::socket(info->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1);
  if (!socket || connect(socket.get(), info->ai_addr, info->ai_addrlen) != 0) return std::nullopt;
  return own_end(socket).first;
}

std::optional<std::string> interface_with(const std::string& address) {
  for (const Interface& interface : interfaces()) {
    if (interface.address == address) return interface.name;
  }
  return std::nullopt;
}

bool has_infiniband_interface() {
  return std::ranges::any_of(interfaces(),
                             [](const Interface& interface) { return interface.name.starts_with("ib"); });
}

}  // namespace cgx::environments
