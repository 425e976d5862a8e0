#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "ops/control/note.h"
#include "ops/control/socket.h"

namespace cgx::control {

// Sends notes to the other members of a group and receives theirs, in order and without ever blocking.
// `wait`, `ready` and `wake` are safe on any thread; the caller serialises the rest.
class Mesh {
 public:
  explicit Mesh(std::vector<Socket> sockets);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  // Returns the peers that `serve` has something to do for.
  std::vector<int> wait(std::chrono::milliseconds timeout) const;
  void wake() const;
  // The same at once, and without using up a `wake`.
  std::vector<int> ready() const;

  void send(int peer, const Note& note);

  // Appends the peer's new notes. Returns false when its connection ends. Throws if a note is malformed.
  bool serve(int peer, std::vector<Note>& notes);

  bool has_backlog(int peer) const { return !connections_[peer].outgoing.empty(); }
  void close(int peer);

 private:
  struct Connection {
    Socket socket;
    std::string incoming{};
    std::string outgoing{};
    bool awaits_room = false;
  };

  std::vector<int> poll(std::chrono::milliseconds timeout) const;
  void write(int peer);
  void subscribe(int operation, int descriptor, int peer, bool to_room) const;

  std::vector<Connection> connections_;
  const int poller_;
  const int alarm_;
};

}  // namespace cgx::control
