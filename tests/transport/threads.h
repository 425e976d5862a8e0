#pragma once

// A transport between the threads of one process. As on a real network, a sender's buffer is read late: only
// when the receiver waits for it.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <vector>

#include "ops/transport/transport.h"

namespace cgx::transport {

inline void run_on_threads(int size, const std::function<void(int)>& rank_main) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(rank_main, rank);
}

class Threads final : public Transport {
 public:
  // What the ranks share.
  struct Network {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::tuple<int, int, int>, Message> in_flight;  // by channel, sender and receiver
    std::map<std::pair<int, int>, std::size_t> bytes;        // by sender and receiver
  };

  Threads(Network& network, int rank) : network_(network), rank_(rank) {}

  std::unique_ptr<Channel> open(int number) override {
    return std::make_unique<ThreadChannel>(network_, number, rank_);
  }

  void abort() noexcept override {}  // every wait has a deadline instead

 private:
  class ThreadChannel final : public Channel {
   public:
    ThreadChannel(Network& network, int number, int rank) : network_(network), number_(number), rank_(rank) {}

    void expect(std::span<const Message> incoming) override {
      incoming_.assign(incoming.begin(), incoming.end());
    }

    void send(std::span<const Message> outgoing) override {
      const std::scoped_lock lock(network_.mutex);
      outgoing_.assign(outgoing.begin(), outgoing.end());
      for (const Message& message : outgoing) {
        if (!network_.in_flight.emplace(std::tuple(number_, rank_, message.peer), message).second) {
          throw std::logic_error("a second message was sent before the first was flushed");
        }
        network_.bytes[{rank_, message.peer}] += message.size;
      }
      network_.changed.notify_all();
    }

    std::span<const Message> receive() override {
      for (const Message& message : incoming_) {
        const std::tuple key(number_, message.peer, rank_);
        const auto lock = wait_until([&] { return network_.in_flight.contains(key); });
        const Message sent = network_.in_flight.extract(key).mapped();
        if (sent.size != message.size) throw std::logic_error("the two ends disagree on a message's size");
        std::copy_n(sent.data, sent.size, message.data);
        network_.changed.notify_all();
      }
      return incoming_;
    }

    void release() override {}

    void flush() override {
      for (const Message& message : outgoing_) {
        wait_until([&] { return !network_.in_flight.contains({number_, rank_, message.peer}); });
      }
    }

   private:
    std::unique_lock<std::mutex> wait_until(const std::function<bool()>& condition) {
      std::unique_lock lock(network_.mutex);
      if (!network_.changed.wait_for(lock, std::chrono::minutes(1), condition))
        throw std::logic_error("deadlock");
      return lock;
    }

    Network& network_;
    const int number_;
    const int rank_;
    std::vector<Message> incoming_;
    std::vector<Message> outgoing_;
  };

  Network& network_;
  const int rank_;
};

}  // namespace cgx::transport
