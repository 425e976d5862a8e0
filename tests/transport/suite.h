#pragma once

// What every transport must do. All ranks call `exercise`, each on its own thread or process.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "ops/codec/combine.h"
#include "ops/transport/transport.h"

namespace cgx::transport::suite {

inline constexpr int kChannelsInUse = 3;
inline constexpr std::size_t kLargestMessage = 300'000;

inline std::size_t outbox_bytes(int size) {
  return kChannelsInUse * size * kLargestMessage;
}

// Both ends work out what a message holds. Some messages are left out, and some are tiny.
inline std::vector<std::byte> message_for(int round, int channel, int sender, int receiver) {
  const std::uint64_t seed = codec::mix(codec::mix(codec::mix(round, channel), sender), receiver);
  const std::size_t sizes[] = {0, 1, 13, 4096, kLargestMessage};
  std::vector<std::byte> bytes(sizes[seed % std::size(sizes)]);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>((seed >> 8) + i + i / 251);
  return bytes;
}

// Keeps several channels in flight, and receives on them in another order than they were sent on.
// `outbox` is `outbox_bytes` of the memory that the transport sends from.
inline void exercise(Transport& transport, int rank, int size, std::byte* outbox) {
  std::vector<std::unique_ptr<Channel>> channels;
  for (const int number : {0, 1, Transport::kChannels - 1}) channels.push_back(transport.open(number));
  std::vector<std::byte> inbox(outbox_bytes(size));

  for (int round = 0; round < 20; ++round) {
    std::vector<Message> incoming[kChannelsInUse];
    for (int channel = 0; channel < kChannelsInUse; ++channel) {
      std::vector<Message> outgoing;
      for (int peer = 0; peer < size; ++peer) {
        if (peer == rank) continue;
        const std::size_t offset = (channel * size + peer) * kLargestMessage;
        const std::size_t expected = message_for(round, channel, peer, rank).size();
        if (expected > 0) incoming[channel].push_back({peer, &inbox[offset], expected});
        const std::vector<std::byte> bytes = message_for(round, channel, rank, peer);
        std::ranges::copy(bytes, outbox + offset);
        if (!bytes.empty()) outgoing.push_back({peer, outbox + offset, bytes.size()});
      }
      channels[channel]->expect(incoming[channel]);
      channels[channel]->send(outgoing);
    }
    for (int channel = kChannelsInUse - 1; channel >= 0; --channel) {
      const std::span<const Message> received = channels[channel]->receive();
      EXPECT_TRUE(std::ranges::equal(received, incoming[channel], {}, &Message::peer, &Message::peer));
      for (const auto& [peer, data, bytes] : received) {
        EXPECT_TRUE(std::ranges::equal(std::span(data, bytes), message_for(round, channel, peer, rank)))
            << "round " << round << ", channel " << channel << ", from " << peer << " to " << rank;
      }
      channels[channel]->release();
    }
    for (const auto& channel : channels) channel->flush();
  }
}

inline void exercise(Transport& transport, int rank, int size) {
  std::vector<std::byte> outbox(outbox_bytes(size));
  exercise(transport, rank, size, outbox.data());
}

}  // namespace cgx::transport::suite
