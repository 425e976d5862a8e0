#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/transport/mpi/runtime.h"

namespace cgx::transport::mpi {

// Messages of any size, under way in one direction. Ranks are those of the whole world.
class PendingMessages {
 public:
  enum Direction { kIncoming, kOutgoing };

  explicit PendingMessages(Direction direction) : incoming_(direction == kIncoming) {}
  PendingMessages(const PendingMessages&) = delete;
  PendingMessages& operator=(const PendingMessages&) = delete;
  ~PendingMessages();

  void start(const Access& access, int rank, int tag, void* data, std::size_t size);
  // Waits for all of them.
  void finish(const Waiter& waiter);

 private:
  struct Fragment {
    MPI_Request request;
    int rank;
    int size;
  };

  bool has_finished(Fragment& fragment) const;

  const bool incoming_;
  std::vector<Fragment> pending_;
};

// Short messages whose length the receiver does not know.
void send_text(std::span<const int> ranks, int tag, const std::string& text, const Waiter& waiter);
std::optional<std::string> try_receive_text(const Access& access, int rank, int tag);

// The tags below the first group's.
constexpr int kGreetingTag = 0;
constexpr int kBroadcastTag = 1;

}  // namespace cgx::transport::mpi
