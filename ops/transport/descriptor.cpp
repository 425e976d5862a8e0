#include "ops/transport/descriptor.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace cgx::transport {
namespace {

void require(bool condition, int error) {
  if (!condition) throw std::system_error(error, std::generic_category());
}

void check(long result) {
  require(result >= 0, errno);
}

Descriptor new_socket() {
  return Descriptor(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// A path that starts with a zero byte is abstract.
sockaddr_un address_of(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  require(name.size() < sizeof address.sun_path, ENAMETOOLONG);
  name.copy(address.sun_path + 1, name.size());
  return address;
}

// A datagram of one byte, with room for one descriptor beside it.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{nullptr, 0, &data, 1, control, CMSG_LEN(sizeof(int)), 0};
};

}  // namespace

Descriptor::Descriptor(int number) : number_(number) {
  check(number);
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor expect_file(const std::string& name) {
  Descriptor socket = new_socket();
  const sockaddr_un address = address_of(name);
  check(bind(socket.number(), reinterpret_cast<const sockaddr*>(&address), sizeof address));
  return socket;
}

void send_file(const Descriptor& file, const std::string& name) {
  sockaddr_un address = address_of(name);
  Envelope envelope;
  envelope.header.msg_name = &address;
  envelope.header.msg_namelen = sizeof address;
  cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int number = file.number();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  const Descriptor socket = new_socket();
  check(sendmsg(socket.number(), &envelope.header, 0));
}

Descriptor receive_file(const Descriptor& socket) {
  Envelope envelope;
  check(recvmsg(socket.number(), &envelope.header, MSG_CMSG_CLOEXEC));
  const cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
  // The kernel drops the descriptor if this process can open no more.
  require(rights != nullptr && rights->cmsg_type == SCM_RIGHTS, EMFILE);
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  Descriptor file(number);
  struct stat status {};
  check(fstat(file.number(), &status));
  require(status.st_uid == geteuid(), EACCES);
  return file;
}

}  // namespace cgx::transport
