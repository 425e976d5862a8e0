#include "ops/control/transfers.h"

namespace cgx::control {
namespace {

// A message can overtake its announcement, and meanwhile another peer's may look like a mismatch.
constexpr int kSightingsToBeSure = 4;

}  // namespace

void TransferMatcher::add(const Transfer& transfer, int count) {
  if ((surplus_[transfer] += count) == 0) surplus_.erase(transfer);
}

void TransferMatcher::record_source(Transfer transfer, int source) {
  add(transfer, 1);
  transfer.peer = source;
  add(transfer, -1);
}

std::optional<Cause> TransferMatcher::check() {
  for (const auto& [transfer, surplus] : surplus_) {
    if (surplus > 0) continue;
    if (std::optional<Cause> mismatch = find_mismatch(transfer)) {
      return ++sightings_ >= kSightingsToBeSure ? mismatch : std::nullopt;
    }
  }
  sightings_ = 0;
  return std::nullopt;
}

std::optional<Cause> TransferMatcher::find_mismatch(const Transfer& receive) const {
  const Transfer* other = nullptr;
  for (auto entry = surplus_.lower_bound({receive.tag, receive.peer, ""}); entry != surplus_.end(); ++entry) {
    const auto& [send, surplus] = *entry;
    if (send.tag != receive.tag || (receive.peer != Transfer::kAnyPeer && send.peer != receive.peer)) break;
    if (surplus < 0) continue;
    if (send.contents == receive.contents) return std::nullopt;
    if (!surplus_.contains({send.tag, Transfer::kAnyPeer, send.contents})) other = &send;
  }
  if (other == nullptr) return std::nullopt;
  return Cause{FaultKind::kMismatch, "a send and its receive differ (tag " + std::to_string(receive.tag) +
                                         "):\n  " + membership_.describe(other->peer) + " sends " +
                                         other->contents + "\n  " + membership_.describe(membership_.rank) +
                                         " expects " + receive.contents};
}

}  // namespace cgx::control
