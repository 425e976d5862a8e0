#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/transport/descriptor.h"
#include "ops/transport/transport.h"

namespace cgx::transport {

// Connects the ranks of one host. Nothing is copied: each rank sends from its outbox, which the others have
// mapped, and they read it there.
//
// The outboxes lie in one file that belongs to no file system, which the first rank makes and hands to the
// others. So it takes no room in /dev/shm, where DataLoaders need it, and it goes with the last of the ranks,
// however they end.
class SharedMemory final : public Transport {
 public:
  // Thrown on all the ranks alike, which can then use another transport.
  struct Unavailable : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  struct Options {
    std::string name;        // for the file and the sockets; unique on this machine
    std::vector<int> ranks;  // all on this host
    int rank = 0;
    std::size_t outbox_bytes = 0;
    bool may_spin = false;  // every rank has a core of its own
  };

  // The ranks agree on the outcome over `bootstrap`.
  SharedMemory(Options options, Channel& bootstrap);

  // Every outgoing message must lie in here.
  std::byte* outbox() const { return outbox_of(member_); }

  std::unique_ptr<Channel> open(int number) override;
  void abort() noexcept override;

 private:
  class SharedChannel;
  struct Doorbell;
  struct Mailbox;

  // Returns when `step` has succeeded on every rank. Throws Unavailable if it has failed on any.
  void take_step(Channel& bootstrap, const std::function<void()>& step) const;
  void map(const Descriptor& file);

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
