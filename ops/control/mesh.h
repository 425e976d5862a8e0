#pragma once

#include <string>
#include <vector>

#include "base/socket.h"
#include "ops/control/messages.h"

namespace cgx::control {

// Sends control messages to the other members of a group and receives theirs, in order and without ever
// blocking. `wait`, `ready` and `wake` are safe on any thread; the caller serialises the rest.
class Mesh {
 public:
  explicit Mesh(std::vector<Socket> sockets);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  // Returns the peers that `serve` has something to do for.
  std::vector<int> wait(Duration timeout) const;
  void wake() const;
  // The same at once, and without using up a `wake`.
  std::vector<int> ready() const;

  void send(int peer, const ControlMessage& message);

  // Appends the peer's new messages. Returns false when its connection ends. Throws MalformedRecord.
  bool serve(int peer, std::vector<ControlMessage>& messages);

  bool has_backlog(int peer) const { return !peers_[peer].outgoing.empty(); }
  void close(int peer);

 private:
  struct PeerSocket {
    Socket socket;
    std::string incoming{};
    std::string outgoing{};
    bool awaits_room = false;
  };

  std::vector<int> poll(Duration timeout) const;
  void write(int peer);
  void subscribe(int operation, int descriptor, int peer, bool to_room) const;

  std::vector<PeerSocket> peers_;
  const int poller_;
  const int alarm_;
};

}  // namespace cgx::control
