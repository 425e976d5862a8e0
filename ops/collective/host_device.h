#pragma once

#include <functional>
#include <vector>

#include "ops/collective/device.h"

namespace cgx::collective {

// The CPU.
class HostDevice final : public Device {
 public:
  // Calls its second argument with every number below the first, on as many threads.
  using Parallel = std::function<void(int, const std::function<void(int)>&)>;

  HostDevice() = default;
  HostDevice(int threads, Parallel parallel) : shares_(threads), parallel_(std::move(parallel)) {}

  void combine(std::span<const codec::Piece> pieces, codec::Dtype dtype,
               std::span<const codec::Source> sources, float divisor,
               const codec::Destination& destination) override;

  std::shared_ptr<std::byte[]> allocate(std::size_t bytes) override;

 private:
  void share_out(std::span<const codec::Piece> pieces, codec::Dtype dtype, std::int64_t values_each);

  std::vector<std::vector<codec::Piece>> shares_;  // one for each thread
  Parallel parallel_;
};

}  // namespace cgx::collective
