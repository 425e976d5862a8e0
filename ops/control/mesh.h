#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/socket.h"
#include "ops/control/directory.h"
#include "ops/control/messages.h"

namespace cgx::control {

// What the handshake leaves to a group's mesh.
struct Sockets {
  std::map<int, Socket> links{};  // to the peers in the tree
  Socket listener{};
  Directory directory{};
};

// Sends control messages to other members of a group and receives theirs, in order and without ever blocking.
//
// Messages to a peer travel on one connection, its link. Those of the tree exist from the start, and any
// member can be dialled later. The new connection becomes the link if there is none. Otherwise it is closed
// after the hellos, and has served to show that the peer is alive: after an outage, it gets through long
// before TCP tries the link again.
//
// `wait`, `ready` and `wake` are safe on any thread; the caller serialises the rest.
class Mesh {
 public:
  // What `serve` found on one connection.
  struct Arrival {
    enum class Kind : std::uint8_t {
      kHello,      // on a new connection
      kBytes,      // the connection is open
      kClosed,     // by the peer's process or by its end
      kTimedOut,   // the network has failed, which says nothing of the peer
      kRefused,    // nobody listens where it was dialled
      kMalformed,  // what follows the messages is none
    };

    int peer = 0;
    Kind kind = Kind::kBytes;
    std::vector<ControlMessage> messages{};
  };

  explicit Mesh(Sockets sockets);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  const Directory& directory() const { return directory_; }

  // Returns the descriptors that `serve` has something to do for.
  std::vector<int> wait(Duration timeout) const;
  void wake() const;
  // The same at once, and without using up a `wake`.
  std::vector<int> ready() const;

  std::optional<Arrival> serve(int descriptor);

  // Does not wait. A failure shows only as the peer's silence.
  void dial(int peer);

  // Closes the connections that have brought no hello since the call before this one.
  void drop_unanswered();

  // The peers that have a link.
  std::vector<int> peers() const;

  // A message to a peer that has no link waits for one.
  void send(std::span<const int> peers, const ControlMessage& message);

  // On every connection: two ranks that dial each other at once have two.
  void send_to_all(const ControlMessage& message);

  // Whether the kernel has yet to take some bytes, and whether the peer's host has got them all.
  bool has_backlog(int peer) const;
  bool is_delivered(int peer) const;

  void close(int peer);
  void close_all();

 private:
  struct Connection {
    Socket socket;
    std::optional<int> peer{};  // until its hello, the one that we have dialled
    bool is_greeted = false;
    bool is_in_use = false;  // the peer has sent more than a hello, so it does not close it lightly
    bool is_overdue = false;
    bool awaits_room = false;
    std::string incoming{};
    std::deque<std::string> outgoing{};
    std::size_t written = 0;  // of the first
  };

  std::vector<int> poll(Duration timeout) const;
  void subscribe(int operation, int descriptor, std::uint32_t events) const;
  Connection& add(Connection connection);
  void drop(int descriptor);
  void accept();
  std::optional<Arrival> read_hello(Connection& connection);
  std::optional<Arrival> read_messages(Connection& connection);
  void link(int peer, Connection& connection);
  void write(Connection& connection, std::string bytes);
  void flush(Connection& connection);

  const Directory directory_;
  Socket listener_;
  std::map<int, Connection> connections_;  // by descriptor
  std::map<int, Connection*> links_;       // by peer
  std::map<int, std::string> unlinked_;    // what waits for a link
  const int poller_;
  const int alarm_;
};

}  // namespace cgx::control
