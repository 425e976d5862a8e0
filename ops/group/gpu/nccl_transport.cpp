#include "ops/group/gpu/nccl_transport.h"

namespace cgx::group {
namespace {

class NcclChannel final : public transport::Channel {
 public:
  using Messages = std::span<const transport::Message>;

  NcclChannel(c10d::Backend& nccl, const GpuDevice& device) : nccl_(nccl), device_(device) {}

  void expect(Messages incoming) override { incoming_.assign(incoming.begin(), incoming.end()); }

  void send(Messages outgoing) override {
    if (incoming_.empty() && outgoing.empty()) return;
    work_ = in_one_group(nccl_, [&] {
      post(&c10d::Backend::recv, incoming_);
      post(&c10d::Backend::send, outgoing);
    });
  }

  Messages receive() override {
    flush();
    return incoming_;
  }

  void release() override {}

  void flush() override {
    if (work_) std::exchange(work_, {})->wait();
  }

 private:
  void post(decltype(&c10d::Backend::send) transfer, Messages messages) {
    for (const transport::Message& message : messages) {
      std::vector<at::Tensor> bytes = {device_.view(message)};
      (nccl_.*transfer)(bytes, message.peer, 0);
    }
  }

  c10d::Backend& nccl_;
  const GpuDevice& device_;
  std::vector<transport::Message> incoming_;
  WorkPtr work_;
};

}  // namespace

WorkPtr in_one_group(c10d::Backend& nccl, const std::function<void()>& transfers) {
  nccl.startCoalescing();
  try {
    transfers();
  } catch (const std::exception&) {
    nccl.endCoalescing();  // or the group would swallow this thread's later calls, on any communicator
    throw;
  }
  return nccl.endCoalescing();
}

std::unique_ptr<transport::Channel> NcclTransport::open(int /*number*/) {
  return std::make_unique<NcclChannel>(nccl_, device_);
}

}  // namespace cgx::group
