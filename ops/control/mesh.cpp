#include "ops/control/mesh.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/record.h"

namespace cgx::control {
namespace {

constexpr int kAlarm = -1;

}  // namespace

Mesh::Mesh(std::vector<Socket> sockets)
    : poller_(epoll_create1(EPOLL_CLOEXEC)), alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (poller_ < 0 || alarm_ < 0) throw std::system_error(errno, std::generic_category(), "cannot poll");
  subscribe(EPOLL_CTL_ADD, alarm_, kAlarm, false);
  for (Socket& socket : sockets) {
    if (socket) subscribe(EPOLL_CTL_ADD, socket.descriptor(), static_cast<int>(peers_.size()), false);
    peers_.push_back({std::move(socket)});
  }
}

Mesh::~Mesh() {
  ::close(alarm_);
  ::close(poller_);
}

void Mesh::subscribe(int operation, int descriptor, int peer, bool to_room) const {
  epoll_event event{.events = EPOLLIN | (to_room ? EPOLLOUT : 0U), .data = {.fd = peer}};
  epoll_ctl(poller_, operation, descriptor, &event);
}

std::vector<int> Mesh::poll(Duration timeout) const {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(poller_, events.data(), events.size(), static_cast<int>(timeout.count()));
  std::vector<int> sources(std::max(count, 0));
  for (int i = 0; i < count; ++i) sources[i] = events[i].data.fd;
  return sources;
}

std::vector<int> Mesh::wait(Duration timeout) const {
  std::vector<int> peers = poll(timeout);
  if (eventfd_t wakes = 0; std::erase(peers, kAlarm) > 0) eventfd_read(alarm_, &wakes);
  return peers;
}

std::vector<int> Mesh::ready() const {
  std::vector<int> peers = poll({});
  std::erase(peers, kAlarm);
  return peers;
}

void Mesh::wake() const {
  eventfd_write(alarm_, 1);
}

void Mesh::send(int peer, const ControlMessage& message) {
  PeerSocket& connection = peers_[peer];
  if (!connection.socket) return;
  connection.outgoing += to_record(message);
  if (!connection.awaits_room) write(peer);
}

void Mesh::write(int peer) {
  PeerSocket& connection = peers_[peer];
  connection.outgoing.erase(0, connection.socket.write(connection.outgoing));
  if (connection.awaits_room == has_backlog(peer)) return;
  connection.awaits_room = has_backlog(peer);
  subscribe(EPOLL_CTL_MOD, connection.socket.descriptor(), peer, connection.awaits_room);
}

bool Mesh::serve(int peer, std::vector<ControlMessage>& messages) {
  PeerSocket& connection = peers_[peer];
  if (!connection.socket) return true;
  if (connection.awaits_room) write(peer);
  const bool open = connection.socket.read(connection.incoming, std::string::npos);
  std::string_view unread = connection.incoming;
  while (auto message = take_record<ControlMessage>(unread)) messages.push_back(std::move(*message));
  connection.incoming.erase(0, connection.incoming.size() - unread.size());
  return open;
}

void Mesh::close(int peer) {
  PeerSocket& connection = peers_[peer];
  if (!connection.socket) return;
  subscribe(EPOLL_CTL_DEL, connection.socket.descriptor(), peer, false);
  // Closing with unread bytes would reset the connection, and could lose our own last message.
  connection.socket.read(connection.incoming, std::string::npos);
  connection = {};
}

}  // namespace cgx::control
