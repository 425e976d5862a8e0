#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace cgx::transport {

struct Message {
  int peer = 0;  // rank in the group, never our own
  std::byte* data = nullptr;
  std::size_t size = 0;  // never 0, and known to both sides
};

// Carries one exchange of messages at a time, at most one to and one from each peer. An exchange is:
//
//   expect, send, receive, release, flush
//
// Every rank of the group makes these calls on all its channels in the same order, with empty lists where it
// has no messages, so a transport may start the receives in `expect` or leave them until `send`.
// One thread drives all the channels of a transport. Failures are exceptions.
class Channel {
 public:
  virtual ~Channel() = default;

  // Gives the buffers for the incoming messages. Does not block.
  virtual void expect(std::span<const Message> incoming) = 0;
  // Starts the outgoing messages, several of which may share a buffer. Does not block.
  virtual void send(std::span<const Message> outgoing) = 0;
  // Waits for the incoming messages and returns them in the order expected. A transport that can lend the
  // sender's memory points them there, instead of filling the buffers.
  virtual std::span<const Message> receive() = 0;
  // Says that the incoming messages have been read. Does not block.
  virtual void release() = 0;
  // Waits until the outgoing buffers may be written again.
  virtual void flush() = 0;
};

// Moves bytes between the ranks of one group.
class Transport {
 public:
  static constexpr int kChannels = 64;

  virtual ~Transport() = default;

  // Channels of the same number are connected across ranks; their messages never meet another channel's.
  // The channel must not outlive the transport.
  virtual std::unique_ptr<Channel> open(int number) = 0;

  // Makes present and future waits throw. Any thread may call it.
  virtual void abort() noexcept = 0;
};

// A transport that queues its work on the device's stream, as NCCL does. A channel's whole exchange happens
// there between `send` and `receive`, and lends no memory. The collectives give each of the transport's
// ranks, in order, a part of `size` bytes.
class StreamTransport : public Transport {
 public:
  virtual void all_to_all(std::byte* from, std::byte* into, std::size_t size) = 0;
  virtual void all_gather(std::byte* parts, std::size_t size) = 0;  // in place
};

}  // namespace cgx::transport
