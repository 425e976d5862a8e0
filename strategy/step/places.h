#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "strategy/step/record.h"

namespace cgx::strategy {

// What each rank has last told of its place in its data, so that a checkpoint can hold it although that rank
// is lost. A rank sends only the bytes that have changed. All ranks get them, so a large change, such as that
// of a loader's buffer, is sent less often than in every step. Each part must therefore be whole by itself.
class Places {
 public:
  using Place = std::map<std::string, std::shared_ptr<const Blob>>;

  explicit Places(int ranks) : latest_(ranks) {}

  // Replaces this rank's place.
  void offer(std::vector<PlacePart> parts) { offered_ = std::move(parts); }
  // Returns the changes to send, without those that would cost too much. `is_rare` allows far more.
  std::vector<PlacePart> take_changes(bool is_rare);
  void count(const std::vector<Record>& records);

  // Places go on changing while a step is under way. `kept` gives them as they were at the last `keep`.
  void keep() { kept_ = latest_; }
  const std::vector<std::shared_ptr<const Place>>& kept() const { return kept_; }

 private:
  std::vector<PlacePart> offered_;
  std::map<std::string, Blob> sent_;
  std::size_t saved_up_ = 0;  // bytes
  std::vector<std::shared_ptr<const Place>> latest_;
  std::vector<std::shared_ptr<const Place>> kept_;
};

}  // namespace cgx::strategy
