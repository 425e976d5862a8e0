#include "strategy/step/places.h"

#include <algorithm>
#include <utility>

namespace cgx::strategy {
namespace {

// A change of this size is sent at once. The states of a rank's generators are smaller.
constexpr std::size_t kSmallChange = 32 << 10;

// Of all ranks together.
constexpr std::size_t kBytesInAStep = 128 << 10;
constexpr std::size_t kMostBytesAtOnce = 32 << 20;

PlacePart change_to(const PlacePart& part, const Blob& earlier) {
  const Blob& now = part.contents;
  const auto [first, first_earlier] = std::ranges::mismatch(now, earlier);
  const auto last = std::mismatch(now.rbegin(), std::reverse_iterator(first), earlier.rbegin(),
                                  std::reverse_iterator(first_earlier))
                        .first.base();
  return {part.name, Blob(first, last), static_cast<std::size_t>(first - now.begin()),
          static_cast<std::size_t>(now.end() - last)};
}

Blob with_change(const Blob& earlier, const PlacePart& change) {
  record::require(change.front <= earlier.size() && change.back <= earlier.size() - change.front);
  Blob now(earlier.data(), earlier.data() + change.front);
  now.insert(now.end(), change.contents.begin(), change.contents.end());
  now.insert(now.end(), earlier.data() + earlier.size() - change.back, earlier.data() + earlier.size());
  return now;
}

}  // namespace

std::vector<PlacePart> Places::take_changes(bool is_rare) {
  std::vector<PlacePart> parts = std::exchange(offered_, {});
  if (parts.empty()) return {};
  for (const auto& [name, contents] : sent_) {
    if (std::ranges::count(parts, name, &PlacePart::name) == 0) parts.push_back({name, {}});
  }
  saved_up_ = std::min(saved_up_ + kBytesInAStep, kMostBytesAtOnce);
  std::vector<PlacePart> changes;
  std::size_t room = kMostBytesAtOnce;
  for (PlacePart& part : parts) {
    Blob& sent = sent_[part.name];
    if (sent == part.contents) continue;
    PlacePart change = change_to(part, sent);
    const std::size_t bytes = change.contents.size() * latest_.size();
    const bool is_large = change.contents.size() > kSmallChange;
    if (bytes > room || (is_large && !is_rare && bytes > saved_up_)) continue;
    room -= bytes;
    if (is_large) saved_up_ -= std::min(saved_up_, bytes);
    sent = std::move(part.contents);
    changes.push_back(std::move(change));
  }
  return changes;
}

void Places::count(const std::vector<Record>& records) {
  for (std::size_t rank = 0; rank < records.size(); ++rank) {
    if (records[rank].place.empty()) continue;
    Place place = latest_[rank] ? *latest_[rank] : Place();
    for (const PlacePart& change : records[rank].place) {
      const auto earlier = place.extract(change.name);
      Blob contents = with_change(earlier ? *earlier.mapped() : Blob(), change);
      if (!contents.empty()) place[change.name] = std::make_shared<Blob>(std::move(contents));
    }
    latest_[rank] = std::make_shared<const Place>(std::move(place));
  }
}

}  // namespace cgx::strategy
