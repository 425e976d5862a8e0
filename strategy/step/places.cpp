#include "strategy/step/places.h"

#include <algorithm>
#include <utility>

namespace cgx::strategy {
namespace {

// Of all ranks together.
constexpr std::size_t kBytesInAStep = 128 << 10;
constexpr std::size_t kMostBytesAtOnce = 32 << 20;

}  // namespace

std::vector<PlacePart> Places::take_changes(bool is_rare) {
  std::vector<PlacePart> changes = std::exchange(offered_, {});
  if (changes.empty()) return changes;
  for (const auto& [name, contents] : sent_) {
    if (std::ranges::count(changes, name, &PlacePart::name) == 0) changes.push_back({name, {}});
  }
  std::erase_if(changes, [this](const PlacePart& part) { return sent_[part.name] == part.contents; });
  std::size_t bytes = 0;
  for (const PlacePart& part : changes) bytes += part.contents.size() * latest_.size();
  saved_up_ = std::min(saved_up_ + kBytesInAStep, kMostBytesAtOnce);
  if (bytes > (is_rare ? kMostBytesAtOnce : saved_up_)) return {};
  saved_up_ -= std::min(saved_up_, bytes);
  for (const PlacePart& part : changes) sent_[part.name] = part.contents;
  return changes;
}

void Places::count(const std::vector<Record>& records) {
  for (std::size_t rank = 0; rank < records.size(); ++rank) {
    if (records[rank].place.empty()) continue;
    Place place = latest_[rank] ? *latest_[rank] : Place();
    for (const PlacePart& part : records[rank].place) {
      place.erase(part.name);
      if (!part.contents.empty()) place[part.name] = std::make_shared<Blob>(part.contents);
    }
    latest_[rank] = std::make_shared<const Place>(std::move(place));
  }
}

}  // namespace cgx::strategy
