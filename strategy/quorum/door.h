#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "base/socket.h"

namespace cgx::strategy {

// The port at which a process answers for its rank. It follows from the launch alone, so a process that is
// started again can be found there, although it knows of no other.
int port_of_door(int main_port, int rank, int ranks);

// Answers one record on each connection, from a thread of its own. So a process that is merely busy answers.
class Door {
 public:
  // Gets the bytes so far, and returns nothing while more are to come. May throw MalformedRecord.
  using Answer = std::function<std::optional<std::string>(std::string_view)>;

  // Throws std::system_error.
  Door(int port, Answer answer);

  // Answers all that has arrived, on this thread.
  void catch_up();

 private:
  struct Visit {
    Socket socket;
    std::string bytes{};  // the request, and then the answer
    bool is_answered = false;
    Deadline deadline{std::chrono::minutes(1)};
  };

  void run(const std::stop_token& stop);
  bool serve(Visit& visit) const;  // returns whether it is over

  const Socket listener_;
  const Answer answer_;
  std::mutex mutex_;
  std::list<Visit> visits_;
  std::jthread thread_;
};

struct Knock {
  Endpoint door;
  Duration patience;
  std::string answer{};
  bool has_ended = false;  // with an answer, or with none as nobody listens there
};

// Sends the request to all the doors at once, and waits for each as long as its patience.
void knock(std::vector<Knock>& knocks, const std::string& request);

}  // namespace cgx::strategy
