#include "ops/control/mesh.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/record.h"

namespace cgx::control {

Mesh::Mesh(Sockets sockets)
    : directory_(std::move(sockets.directory)),
      listener_(std::move(sockets.listener)),
      poller_(epoll_create1(EPOLL_CLOEXEC)),
      alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (poller_ < 0 || alarm_ < 0) throw std::system_error(errno, std::generic_category(), "cannot poll");
  subscribe(EPOLL_CTL_ADD, alarm_, EPOLLIN);
  // By its edges, or a call that cannot be accepted would keep the poller awake.
  subscribe(EPOLL_CTL_ADD, listener_.descriptor(), EPOLLIN | EPOLLET);
  for (auto& [peer, socket] : sockets.links) {
    link(peer, add({.socket = std::move(socket), .peer = peer, .is_greeted = true, .is_in_use = true}));
  }
}

Mesh::~Mesh() {
  ::close(alarm_);
  ::close(poller_);
}

void Mesh::subscribe(int operation, int descriptor, std::uint32_t events) const {
  epoll_event event{.events = events, .data = {.fd = descriptor}};
  epoll_ctl(poller_, operation, descriptor, &event);
}

std::vector<int> Mesh::poll(Duration timeout) const {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(poller_, events.data(), events.size(), static_cast<int>(timeout.count()));
  std::vector<int> descriptors(std::max(count, 0));
  for (int i = 0; i < count; ++i) descriptors[i] = events[i].data.fd;
  return descriptors;
}

std::vector<int> Mesh::wait(Duration timeout) const {
  std::vector<int> descriptors = poll(timeout);
  if (eventfd_t wakes = 0; std::erase(descriptors, alarm_) > 0) eventfd_read(alarm_, &wakes);
  return descriptors;
}

std::vector<int> Mesh::ready() const {
  std::vector<int> descriptors = poll({});
  std::erase(descriptors, alarm_);
  return descriptors;
}

void Mesh::wake() const {
  eventfd_write(alarm_, 1);
}

Mesh::Connection& Mesh::add(Connection connection) {
  const int descriptor = connection.socket.descriptor();
  subscribe(EPOLL_CTL_ADD, descriptor, EPOLLIN);
  return connections_[descriptor] = std::move(connection);
}

void Mesh::drop(int descriptor) {
  Connection& connection = connections_.at(descriptor);
  subscribe(EPOLL_CTL_DEL, descriptor, 0);
  // Closing with unread bytes would reset the connection, and could lose our own last message.
  connection.socket.read(connection.incoming, std::string::npos);
  std::erase_if(links_, [&](const auto& entry) { return entry.second == &connection; });
  connections_.erase(descriptor);
}

void Mesh::link(int peer, Connection& connection) {
  connection.socket.never_time_out();
  if (!links_.try_emplace(peer, &connection).second) return;
  if (auto waiting = unlinked_.extract(peer)) write(connection, std::move(waiting.mapped()));
}

void Mesh::dial(int peer) {
  try {
    write(add({Socket::dial(directory_.entries[peer].endpoint), peer}), directory_.hello_to(peer));
  } catch (const std::system_error&) {
    return;  // there is no route, or no descriptor
  }
}

void Mesh::accept() {
  try {
    while (Socket socket = listener_.accept()) add({std::move(socket)});
  } catch (const std::system_error&) {
    return;  // there is no descriptor, and the caller will try again
  }
}

void Mesh::drop_unanswered() {
  std::vector<int> unanswered;
  for (auto& [descriptor, connection] : connections_) {
    if (!connection.is_greeted && std::exchange(connection.is_overdue, true))
      unanswered.push_back(descriptor);
  }
  for (const int descriptor : unanswered) drop(descriptor);
}

std::optional<Mesh::Arrival> Mesh::serve(int descriptor) {
  if (descriptor == listener_.descriptor()) accept();
  const auto entry = connections_.find(descriptor);
  if (entry == connections_.end()) return std::nullopt;
  Connection& connection = entry->second;
  if (connection.awaits_room) flush(connection);
  return connection.is_greeted ? read_messages(connection) : read_hello(connection);
}

std::optional<Mesh::Arrival> Mesh::read_hello(Connection& connection) {
  const Socket& socket = connection.socket;
  std::string& hello = connection.incoming;
  const std::size_t size = directory_.hello_size();
  if (socket.read(hello, size - hello.size()) && hello.size() < size) return std::nullopt;

  const std::optional<int> dialled = connection.peer;
  const std::optional<int> sender = directory_.sender_of(std::exchange(hello, {}));
  if (!sender || (dialled && sender != dialled)) {
    const bool is_refused = socket.error() == ECONNREFUSED;
    drop(socket.descriptor());
    if (dialled && is_refused) return Arrival{*dialled, Arrival::Kind::kRefused};
    return std::nullopt;
  }
  connection.peer = sender;
  connection.is_greeted = true;
  if (!dialled) {
    write(connection, directory_.hello_to(*sender));
  } else if (links_.contains(*sender)) {
    drop(socket.descriptor());
  } else {
    link(*sender, connection);
  }
  return Arrival{*sender, Arrival::Kind::kHello};
}

std::optional<Mesh::Arrival> Mesh::read_messages(Connection& connection) {
  Arrival arrival{connection.peer.value_or(0)};
  const std::size_t known = connection.incoming.size();
  if (!connection.socket.read(connection.incoming, std::string::npos)) {
    const int error = connection.socket.error();
    const bool was_in_use = connection.is_in_use;
    drop(connection.socket.descriptor());
    const bool by_peer = error == 0 || error == ECONNRESET || error == EPIPE;
    arrival.kind = by_peer ? Arrival::Kind::kClosed : Arrival::Kind::kTimedOut;
    return was_in_use ? std::optional(arrival) : std::nullopt;
  }
  if (connection.incoming.size() == known) return std::nullopt;
  if (!std::exchange(connection.is_in_use, true)) link(arrival.peer, connection);

  std::string_view unread = connection.incoming;
  try {
    while (auto message = take_record<ControlMessage>(unread))
      arrival.messages.push_back(std::move(*message));
  } catch (const MalformedRecord&) {
    arrival.kind = Arrival::Kind::kMalformed;
    unread = {};
  }
  connection.incoming.erase(0, connection.incoming.size() - unread.size());
  return arrival;
}

std::vector<int> Mesh::peers() const {
  std::vector<int> peers;
  peers.reserve(links_.size());
  for (const auto& [peer, connection] : links_) peers.push_back(peer);
  return peers;
}

void Mesh::send(std::span<const int> peers, const ControlMessage& message) {
  if (peers.empty()) return;
  const std::string bytes = to_record(message);
  for (const int peer : peers) {
    if (const auto entry = links_.find(peer); entry != links_.end()) {
      write(*entry->second, bytes);
    } else {
      unlinked_[peer] += bytes;
    }
  }
}

void Mesh::send_to_all(const ControlMessage& message) {
  const std::string bytes = to_record(message);
  for (auto& [descriptor, connection] : connections_) {
    if (connection.is_greeted) write(connection, bytes);
  }
}

void Mesh::write(Connection& connection, std::string bytes) {
  connection.outgoing.push_back(std::move(bytes));
  if (!connection.awaits_room) flush(connection);
}

void Mesh::flush(Connection& connection) {
  auto& outgoing = connection.outgoing;
  for (; !outgoing.empty(); outgoing.pop_front(), connection.written = 0) {
    connection.written += connection.socket.write(std::string_view(outgoing[0]).substr(connection.written));
    if (connection.written < outgoing[0].size()) break;
  }
  if (connection.awaits_room != outgoing.empty()) return;
  connection.awaits_room = !outgoing.empty();
  subscribe(EPOLL_CTL_MOD, connection.socket.descriptor(),
            EPOLLIN | (connection.awaits_room ? EPOLLOUT : 0U));
}

bool Mesh::has_backlog(int peer) const {
  const auto entry = links_.find(peer);
  return entry != links_.end() && entry->second->awaits_room;
}

bool Mesh::is_delivered(int peer) const {
  return !has_backlog(peer) && links_.at(peer)->socket.is_delivered();
}

void Mesh::close(int peer) {
  std::vector<int> descriptors;
  for (const auto& [descriptor, connection] : connections_) {
    if (connection.peer == peer) descriptors.push_back(descriptor);
  }
  for (const int descriptor : descriptors) drop(descriptor);
  unlinked_.erase(peer);
}

void Mesh::close_all() {
  subscribe(EPOLL_CTL_DEL, listener_.descriptor(), 0);
  listener_ = {};
  while (!connections_.empty()) drop(connections_.begin()->first);
}

}  // namespace cgx::control
