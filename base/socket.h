#pragma once

// Addresses here are numeric, IPv4 or IPv6. What may be a name is called a host.

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/deadline.h"

namespace cgx {

struct Endpoint {
  std::string address;
  int port = 0;

  bool operator==(const Endpoint&) const = default;
  auto fields() { return std::tie(address, port); }
};

// A TCP socket that never blocks. A forked child, such as a DataLoader worker, does not keep it open: that
// would hide the death of its parent.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int descriptor);  // takes it over
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)), error_(other.error_) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  // These throw std::system_error. Port 0 takes any that is free.
  static Socket listen(const Endpoint& endpoint);
  static Socket listen_on_all_addresses(int port);
  static Socket connect(const Endpoint& endpoint, Duration timeout);
  // Does not wait for the answer. Until that comes the socket takes no bytes, and `read` reports a refusal.
  static Socket dial(const Endpoint& endpoint);

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  Endpoint own_end() const;

  // Hands the descriptor over to the caller.
  int release();

  // Returns an empty socket if nobody is calling.
  Socket accept() const;

  // Appends what has arrived, up to `limit` bytes. Returns false once the connection has ended.
  bool read(std::string& into, std::size_t limit) const;

  // Returns how many bytes were taken. A connection that has ended takes them all; `read` reports it.
  std::size_t write(std::string_view bytes) const;

  // The errno with which the connection ended, or 0 if the other end closed it.
  int error() const { return error_; }

  // Whether the other host has acknowledged all that was written. Closing any earlier can lose the rest.
  bool is_delivered() const;

  // Keeps the kernel from giving up on a connection that does not answer, for an owner that judges that
  // itself.
  void never_time_out() const;

 private:
  int descriptor_ = -1;
  mutable int error_ = 0;  // the kernel reports it only once
};

// Two processes are on one host if both of these are equal: machines can share a name, and containers a
// machine.
std::string host_name();
std::string machine_id();

// In the resolver's order. Empty if the name is unknown.
std::vector<std::string> resolve(const std::string& host);

bool is_loopback(std::string_view address);

// This host's address on its route to `address`. Sends nothing.
std::optional<std::string> route_to(const std::string& address);

// An entry for each address of each network interface.
struct Interface {
  std::string name;
  std::string address;
  bool is_up = false;
};
std::vector<Interface> interfaces();

}  // namespace cgx
