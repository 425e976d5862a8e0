#pragma once

#include <optional>
#include <string>
#include <vector>

namespace cgx::environments {

// All addresses here are numeric, IPv4 or IPv6, unless they are called a host.

// Owns a file descriptor.
class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(other.release()) {}
  Socket& operator=(Socket&&) = delete;
  ~Socket();

  explicit operator bool() const { return descriptor_ >= 0; }
  int get() const { return descriptor_; }
  int release();

 private:
  int descriptor_;
};

// Throws std::system_error.
Socket listen_on(int port, bool loopback_only);
int free_port();

std::string host_name();

// Empty if the name is unknown.
std::vector<std::string> resolve(const std::string& host);

bool is_loopback(const std::string& address);
bool is_own(const std::string& address);

// Those by which other hosts might reach this one.
std::vector<std::string> own_addresses();

// Connects and hangs up. Returns 0, or the errno.
int knock(const std::string& address, int port);

// This host's address on its route to `address`. Sends nothing.
std::optional<std::string> route_to(const std::string& address);

std::optional<std::string> interface_with(const std::string& address);
bool has_infiniband_interface();

}  // namespace cgx::environments
