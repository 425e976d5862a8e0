#include "base/gather.h"

#include "base/text.h"

namespace cgx {
namespace {

constexpr const char* kTicketsKey = "cgx/tickets";
constexpr const char* kRoundKey = "cgx/round";

// The key stays, as a rank that has just found it set would otherwise wait for its value.
constexpr const char* kWithdrawn = "withdrawn";

}  // namespace

Round::Round(Store& store, int rank) : store_(store) {
  if (rank == 0) {
    name_ = random_token();
  } else {
    ticket_ = store.add(kTicketsKey, 1);
  }
}

std::string Round::poll() {
  if (!name_.empty()) {
    store_.set(kRoundKey, concat(name_, " ", store_.add(kTicketsKey, 0)));
    return "cgx/" + name_ + "/";
  }
  const std::vector<std::string> words = split(store_.get(kRoundKey).value_or(""), " ");
  return words.size() == 2 && to_integer(words[1]) >= ticket_ ? "cgx/" + printable(words[0]) + "/" : "";
}

std::vector<std::string> Gather::poll() {
  // Some ranks may already be making their next attempt. So rank 0 admits nobody to a round that is complete,
  // and the others do not leave one that was complete when the next was opened.
  std::string latest = rank_ == 0 ? "" : round_.poll();
  if (!prefix_.empty()) {
    std::vector<std::string> keys(size_);
    for (int rank = 0; rank < size_; ++rank) keys[rank] = key_of(rank);
    std::vector<std::string> entries = store_.get_all(keys, {});
    if (!entries.empty() && std::ranges::count(entries, kWithdrawn) == 0) return entries;
  }
  if (rank_ == 0) latest = round_.poll();
  if (latest != prefix_ && !latest.empty()) {
    prefix_ = latest;
    store_.set(key_of(rank_), entry_);
  }
  return {};
}

bool Gather::is_absent(int rank) const {
  return prefix_.empty() ? rank == 0 : store_.get(key_of(rank)).value_or(kWithdrawn) == kWithdrawn;
}

void Gather::withdraw() const {
  if (!prefix_.empty()) store_.set(key_of(rank_), kWithdrawn);
}

}  // namespace cgx
