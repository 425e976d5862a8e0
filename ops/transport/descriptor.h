#pragma once

// Hands an open file to another process of the same user, which needs no name for the file. It travels over a
// Unix socket in Linux's abstract namespace, whose names vanish with their sockets.
//
// Nothing here blocks, and every failure is a std::system_error.

#include <string>
#include <utility>

namespace cgx::transport {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number);  // what a system call has just returned; throws its errno
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_ = -1;
};

// Returns a socket to which `send_file` can send by this name.
Descriptor expect_file(const std::string& name);
void send_file(const Descriptor& file, const std::string& name);
// Takes the file that has been sent. Any user can send one, so it is refused unless it is this user's.
Descriptor receive_file(const Descriptor& socket);

}  // namespace cgx::transport
