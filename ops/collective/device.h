#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "ops/codec/combine.h"

namespace cgx::collective {

// All that the collective needs of the processor that holds the tensor. It never touches values itself.
class Device {
 public:
  virtual ~Device() = default;

  // As codec::combine. It may finish later, in order with this device's other work, but reads the spans now.
  virtual void combine(std::span<const codec::Piece> pieces, codec::Dtype dtype,
                       std::span<const codec::Source> sources, float divisor,
                       const codec::Destination& destination) = 0;

  virtual std::shared_ptr<std::byte[]> allocate(std::size_t bytes) = 0;
};

}  // namespace cgx::collective
