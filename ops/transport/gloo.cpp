#include "ops/transport/gloo.h"

namespace cgx::transport {
namespace {

class GlooChannel final : public Channel {
 public:
  GlooChannel(c10d::Backend& gloo, int tag) : gloo_(gloo), tag_(tag) {}

  void expect(std::span<const Message> incoming) override {
    incoming_.assign(incoming.begin(), incoming.end());
    for (const Message& message : incoming)
      receives_.push_back(gloo_.recv(wrap(message), message.peer, tag_));
  }

  void send(std::span<const Message> outgoing) override {
    for (const Message& message : outgoing) sends_.push_back(gloo_.send(wrap(message), message.peer, tag_));
  }

  std::span<const Message> receive() override {
    wait_for(receives_);
    return incoming_;
  }

  void release() override {}

  void flush() override { wait_for(sends_); }

 private:
  using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

  static void wait_for(Works& works) {
    for (const auto& work : works) work->wait();
    works.clear();
  }

  std::vector<at::Tensor>& wrap(const Message& message) {
    tensors_[0] = at::from_blob(message.data, {static_cast<std::int64_t>(message.size)}, at::kByte);
    return tensors_;
  }

  c10d::Backend& gloo_;
  const int tag_;
  std::vector<at::Tensor> tensors_{1};
  std::vector<Message> incoming_;
  Works receives_;
  Works sends_;
};

}  // namespace

std::unique_ptr<Channel> Gloo::open(int number) {
  return std::make_unique<GlooChannel>(*gloo_, kFirstTag + number);
}

// Gloo has no abort, but when any receive times out it fails all pending work and closes every connection.
void Gloo::abort() noexcept {
  for (int peer = 0; peer < gloo_->getSize(); ++peer) {
    if (peer == gloo_->getRank()) continue;
    try {
      std::vector<at::Tensor> never_sent = {at::empty({1}, at::kByte)};
      gloo_->recv(never_sent, peer, kLastTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      continue;  // timed out as intended, or this connection was closed already
    }
  }
}

}  // namespace cgx::transport
