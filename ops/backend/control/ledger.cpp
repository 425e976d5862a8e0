#include "ops/backend/control/ledger.h"

#include <algorithm>

namespace cgx::control {
namespace {

constexpr std::size_t kMostVariants = 6;

}  // namespace

std::optional<std::string> Ledger::record_own(Call call, std::uint64_t position) {
  call.text = printable(call.text);
  own_.push_back({std::move(call), position});
  return advance();
}

std::optional<std::string> Ledger::record(int peer, Note call) {
  if (theirs_[peer].empty()) ++peers_ahead_;
  theirs_[peer].push_back(std::move(call));
  return advance();
}

std::optional<std::string> Ledger::advance() {
  while (!own_.empty() && peers_ahead_ == roster_.size() - 1) {
    for (int peer = 0; peer < roster_.size(); ++peer) {
      if (peer == roster_.rank) continue;
      if (auto disagreement = compare(peer)) return disagreement;
    }
    own_.pop_front();
    for (std::deque<Note>& calls : theirs_) {
      if (calls.empty()) continue;
      calls.pop_front();
      if (calls.empty()) --peers_ahead_;
    }
    ++agreed_;
  }
  return std::nullopt;
}

std::optional<std::string> Ledger::compare(int peer) const {
  const Call& call = own_.front().call;
  const std::uint64_t position = own_.front().position;
  const Note& theirs = theirs_[peer].front();
  if (theirs.text != call.text) return show_calls("the ranks made different calls");
  if (theirs.fingerprint != call.fingerprint) {
    return roster_.describe(peer) + " and " + roster_.describe(roster_.rank) + " both called " + call.text +
           ", but with different parameters, different bits for some of them, or at different steps";
  }
  const auto miscount = [&](int sender, std::int64_t sent, int receiver, std::int64_t expected) {
    return "in " + call.text + ", " + roster_.describe(sender) + " sends " + std::to_string(sent) +
           " values to " + roster_.describe(receiver) + ", which expects " + std::to_string(expected);
  };
  if (!call.sent.empty() && call.sent[peer] != theirs.expected) {
    return miscount(roster_.rank, call.sent[peer], peer, theirs.expected);
  }
  if (!call.expected.empty() && call.expected[peer] != theirs.sent) {
    return miscount(peer, theirs.sent, roster_.rank, call.expected[peer]);
  }
  // Of the two ranks, the one that made the call later can tell what it did in the other's place.
  if (theirs.position != CallOrder::kUnordered && theirs.position < position &&
      order_.may_have_been(theirs.position, call.text)) {
    return "the ranks use groups of the same members in different orders: " + roster_.describe(peer) +
           " called " + call.text + " in " + roster_.describe_group() + " where " +
           roster_.describe(roster_.rank) +
           " called it in another. Every rank must create such groups, and call on them, in the same order";
  }
  return std::nullopt;
}

std::string Ledger::show_calls(const std::string& problem) const {
  std::vector<std::pair<std::string, std::vector<int>>> variants;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    const std::string& text = rank == roster_.rank ? own_.front().call.text : theirs_[rank].front().text;
    auto variant = std::ranges::find(variants, text, [](const auto& each) { return each.first; });
    if (variant == variants.end()) variant = variants.insert(variants.end(), {text, {}});
    variant->second.push_back(rank);
  }
  std::string message = problem + " (call " + std::to_string(agreed_ + 1) + " of the group):";
  for (const auto& [text, ranks] : std::span(variants).first(std::min(variants.size(), kMostVariants))) {
    message += "\n  " + roster_.describe(ranks) + ": " + text;
  }
  return message;
}

}  // namespace cgx::control
