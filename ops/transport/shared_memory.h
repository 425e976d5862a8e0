#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/transport/transport.h"

namespace cgx::transport {

// Connects the ranks of one host. Nothing is copied: each rank sends from its outbox, which the others have
// mapped, and they read it there.
class SharedMemory final : public Transport {
 public:
  // Thrown on all the ranks alike, which can then use another transport.
  struct Unavailable : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  struct Options {
    std::string name;        // of a file in /dev/shm that nobody else can have guessed
    std::vector<int> ranks;  // all on this host
    int rank = 0;
    std::size_t outbox_bytes = 0;
    bool may_spin = false;  // every rank has a core of its own
  };

  // The ranks agree on the outcome over `bootstrap`. The file is gone again when this returns or throws.
  SharedMemory(Options options, Channel& bootstrap);

  // Every outgoing message must lie in here.
  std::byte* outbox() const { return outbox_of(member_); }

  std::unique_ptr<Channel> open(int number) override;
  void abort() noexcept override;

 private:
  class SharedChannel;
  struct Doorbell;
  struct Mailbox;

  int attach(int flags);
  void agree(int error, Channel& bootstrap) const;

  int member_of(int rank) const;
  std::byte* outbox_of(int member) const;
  Doorbell& doorbell_of(int member) const;
  Mailbox& mailbox(int channel, int sender, int receiver) const;
  void ring(int member) const;
  void wait_for(const std::atomic<std::uint32_t>& counter, std::uint32_t value) const;

  const Options options_;
  const int member_;
  const std::size_t header_bytes_;
  const std::size_t region_bytes_;  // each rank has one: its doorbell, its incoming mailboxes and its outbox
  std::shared_ptr<std::byte> mapping_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace cgx::transport
