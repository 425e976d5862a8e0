#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <optional>
#include <string>
#include <vector>

#include "base/hash.h"
#include "ops/control/monitor.h"
#include "ops/group/staging.h"
#include "ops/transport/gloo.h"

namespace cgx::group {

// Stands in for Gloo in one send or receive. Gloo aborts the process on a message that is too long for its
// receive, and takes one that is too short. So the contents are made part of the tag, which keeps such a pair
// from meeting, and the monitor is told of both, so that it can say why they do not.
class TypedTransfers final : public c10d::Backend {
 public:
  TypedTransfers(c10d::Backend& gloo, control::Monitor& monitor, std::string contents)
      : Backend(gloo.getRank(), gloo.getSize()),
        gloo_(gloo),
        monitor_(monitor),
        contents_(std::move(contents)) {}

  c10::intrusive_ptr<c10d::Work> send(Tensors& tensors, int destination, int tag) override {
    auto work = gloo_.send(tensors, destination, typed(tag));
    monitor_.announce_send({tag, destination, contents_});
    return work;
  }

  c10::intrusive_ptr<c10d::Work> recv(Tensors& tensors, int source, int tag) override {
    auto work = gloo_.recv(tensors, source, typed(tag));
    monitor_.record_receive({tag, source, contents_});
    return work;
  }

  c10::intrusive_ptr<c10d::Work> recvAnysource(Tensors& tensors, int tag) override {
    auto work = gloo_.recvAnysource(tensors, typed(tag));
    monitor_.record_receive(
        from_any_peer_.emplace(control::Transfer{tag, control::Transfer::kAnyPeer, contents_}));
    return work;
  }

  const std::optional<control::Transfer>& from_any_peer() const { return from_any_peer_; }

 private:
  // Rotates the tags that are the user's by a hash of the contents. Gloo refuses negative ones.
  int typed(int tag) const {
    using transport::Gloo;
    constexpr std::uint64_t kReserved = Gloo::kLastTag - Gloo::kFirstTag + 1;
    constexpr std::uint64_t kFree = (std::uint64_t{1} << 31) - kReserved;
    if (tag < 0) return tag;
    const std::uint64_t index =
        (hash_of(contents_) % kFree + tag - (tag > Gloo::kLastTag ? kReserved : 0)) % kFree;
    return static_cast<int>(index < Gloo::kFirstTag ? index : index + kReserved);
  }

  c10d::Backend& gloo_;
  control::Monitor& monitor_;
  const std::string contents_;
  std::optional<control::Transfer> from_any_peer_;
};

}  // namespace cgx::group
