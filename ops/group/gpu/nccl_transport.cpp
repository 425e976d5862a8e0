#include "ops/group/gpu/nccl_transport.h"

namespace cgx::group {

class NcclTransport::NcclChannel final : public transport::Channel {
 public:
  using Messages = std::span<const transport::Message>;

  explicit NcclChannel(const NcclTransport& transport) : transport_(transport) {}

  void expect(Messages incoming) override { incoming_.assign(incoming.begin(), incoming.end()); }

  void send(Messages outgoing) override {
    if (incoming_.empty() && outgoing.empty()) return;
    work_ = in_one_group(transport_.backend_, [&] {
      post(&c10d::Backend::recv, incoming_);
      post(&c10d::Backend::send, outgoing);
    });
  }

  Messages receive() override {
    flush();
    return incoming_;
  }

  void release() override {}

  void flush() override { wait_for(std::exchange(work_, {})); }

 private:
  void post(decltype(&c10d::Backend::send) transfer, Messages messages) {
    for (const transport::Message& message : messages) {
      std::vector<at::Tensor> bytes = {transport_.device_.view(message.data, message.size)};
      (transport_.backend_.*transfer)(bytes, transport_.nccl_.rank_of(message.peer), 0);
    }
  }

  const NcclTransport& transport_;
  std::vector<transport::Message> incoming_;
  WorkPtr work_;
};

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

void NcclTransport::all_to_all(std::byte* from, std::byte* into, std::size_t size) {
  at::Tensor input = device_.view(from, backend_.getSize() * size);
  at::Tensor output = device_.view(into, backend_.getSize() * size);
  std::vector<std::int64_t> equal_parts;
  wait_for(backend_.alltoall_base(output, input, equal_parts, equal_parts,
                                  on_current_stream<c10d::AllToAllOptions>()));
}

void NcclTransport::all_gather(std::byte* parts, std::size_t size) {
  at::Tensor input = device_.view(parts + backend_.getRank() * size, size);
  at::Tensor output = device_.view(parts, backend_.getSize() * size);
  wait_for(backend_._allgather_base(output, input, on_current_stream<c10d::AllgatherOptions>()));
}

std::unique_ptr<transport::Channel> NcclTransport::open(int /*number*/) {
  return std::make_unique<NcclChannel>(*this);
}

}  // namespace cgx::group
