#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <utility>

namespace cgx::control {

// A numeric IPv4 or IPv6 address, and a port.
struct Endpoint {
  std::string address;
  int port = 0;

  bool is_loopback() const { return address.starts_with("127.") || address == "::1"; }
};

// The address that Gloo will use: that of GLOO_SOCKET_IFNAME, else of the host's name, else loopback.
std::string gloo_address();

// A TCP socket that never blocks. A forked child, such as a DataLoader worker, does not keep it open: that
// would hide the death of its parent.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  // These throw std::system_error. Port 0 takes any that is free.
  static Socket listen(const Endpoint& endpoint);
  static Socket connect(const Endpoint& endpoint, std::chrono::milliseconds timeout);

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  int port() const;

  // Returns an empty socket if nobody is calling.
  Socket accept() const;

  // Appends what has arrived, up to `limit` bytes. Returns false once the connection has ended.
  bool read(std::string& into, std::size_t limit) const;

  // Returns how many bytes were taken. A connection that has ended takes them all; `read` reports it.
  std::size_t write(std::string_view bytes) const;

 private:
  explicit Socket(int descriptor);

  int descriptor_ = -1;
};

}  // namespace cgx::control
