#include "ops/transport/gloo.h"

namespace cgx::transport {

class Gloo::GlooChannel final : public Channel {
 public:
  GlooChannel(Gloo& transport, int tag) : transport_(transport), gloo_(*transport.gloo_), tag_(tag) {}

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

  void wait_for(Works& works) {
    for (const auto& work : works) transport_.wait_for(work);
    works.clear();
  }

  std::vector<at::Tensor>& wrap(const Message& message) {
    tensors_[0] = at::from_blob(message.data, {static_cast<std::int64_t>(message.size)}, at::kByte);
    return tensors_;
  }

  Gloo& transport_;
  c10d::Backend& gloo_;
  const int tag_;
  std::vector<at::Tensor> tensors_{1};
  std::vector<Message> incoming_;
  Works receives_;
  Works sends_;
};

void Gloo::wait_for(c10::intrusive_ptr<c10d::Work> work) {
  std::unique_lock lock(mutex_);
  awaited_ = work;
  const bool aborted = aborted_;
  lock.unlock();
  // Unless it is given one, this wait keeps the timeout that Gloo was made with, and ignores `setTimeout`.
  if (aborted || !work->wait(timeout_)) throw std::runtime_error("the Gloo transport was aborted");
}

std::unique_ptr<Channel> Gloo::open(int number) {
  return std::make_unique<GlooChannel>(*this, kFirstTag + number);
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
  // That does not wake a wait whose message is half sent or half read.
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  if (awaited_) awaited_->abort();
}

}  // namespace cgx::transport
