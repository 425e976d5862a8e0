#include "ops/control/agreement.h"

#include <algorithm>

#include "base/text.h"

namespace cgx::control {
namespace {

constexpr std::size_t kMostVariants = 6;

}  // namespace

std::optional<Cause> Agreement::record_own(Call call, std::uint64_t position) {
  own_.push_back({std::move(call), position});
  return advance();
}

std::optional<Cause> Agreement::record(int peer, CallMade call) {
  if (theirs_[peer].empty()) ++peers_ahead_;
  theirs_[peer].push_back(std::move(call));
  return advance();
}

std::optional<Cause> Agreement::advance() {
  while (!own_.empty() && peers_ahead_ == membership_.size() - 1) {
    for (int peer = 0; peer < membership_.size(); ++peer) {
      if (peer == membership_.rank) continue;
      if (auto mismatch = compare(peer))
        return find_failure().value_or(Cause{FaultKind::kMismatch, *mismatch});
    }
    own_.pop_front();
    for (std::deque<CallMade>& calls : theirs_) {
      if (calls.empty()) continue;
      calls.pop_front();
      if (calls.empty()) --peers_ahead_;
    }
    ++agreed_;
  }
  return std::nullopt;
}

std::optional<Cause> Agreement::find_failure() const {
  for (int rank = 0; rank < membership_.size(); ++rank) {
    const bool is_own = rank == membership_.rank;
    if ((is_own ? own_.front().call.signature : theirs_[rank].front().signature) != kFailureSignature)
      continue;
    const std::string& text = is_own ? own_.front().call.text : theirs_[rank].front().text;
    return Cause{FaultKind::kFailed, membership_.describe(rank) + " " + text};
  }
  return std::nullopt;
}

std::optional<std::string> Agreement::compare(int peer) const {
  const Call& call = own_.front().call;
  const std::uint64_t position = own_.front().position;
  const CallMade& theirs = theirs_[peer].front();
  if (theirs.signature != call.signature) return show_calls();
  if (theirs.fingerprint != call.fingerprint) {
    return membership_.describe(peer) + " and " + membership_.describe(membership_.rank) + " both called " +
           call.text +
           ", but with different parameters, different bits for some of them, or at different steps";
  }
  const auto miscount = [&](int sender, std::int64_t sent, int receiver, std::int64_t expected) {
    return concat("in ", call.text, ", ", membership_.describe(sender), " sends ", sent, " values to ",
                  membership_.describe(receiver), ", which expects ", expected);
  };
  if (!call.sent.empty() && call.sent[peer] != theirs.expected) {
    return miscount(membership_.rank, call.sent[peer], peer, theirs.expected);
  }
  if (!call.expected.empty() && call.expected[peer] != theirs.sent) {
    return miscount(peer, theirs.sent, membership_.rank, call.expected[peer]);
  }
  // Of the two ranks, the one that made the call later can tell what it did in the other's place.
  if (theirs.position != CallOrder::kUnordered && theirs.position < position &&
      order_.may_have_been(theirs.position, call.signature)) {
    return "the ranks use groups of the same members in different orders: " + membership_.describe(peer) +
           " called " + call.text + " in " + membership_.describe_group() + " where " +
           membership_.describe(membership_.rank) +
           " called it in another. Every rank must create such groups, and call on them, in the same order";
  }
  return std::nullopt;
}

std::string Agreement::show_calls() const {
  struct Variant {
    std::uint64_t signature;
    std::string text;
    std::vector<int> ranks{};
  };
  std::vector<Variant> variants;
  for (int rank = 0; rank < membership_.size(); ++rank) {
    const Variant made = rank == membership_.rank
                             ? Variant{own_.front().call.signature, own_.front().call.text}
                             : Variant{theirs_[rank].front().signature, theirs_[rank].front().text};
    auto variant = std::ranges::find(variants, made.signature, &Variant::signature);
    if (variant == variants.end()) variant = variants.insert(variants.end(), made);
    variant->ranks.push_back(rank);
  }
  std::string message = concat("the ranks made different calls (call ", agreed_ + 1, " of the group):");
  for (const Variant& variant : std::span(variants).first(std::min(variants.size(), kMostVariants))) {
    message += "\n  " + membership_.describe(variant.ranks) + ": " + variant.text;
  }
  return message;
}

}  // namespace cgx::control
