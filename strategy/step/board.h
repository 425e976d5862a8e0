#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/group/group.h"

namespace cgx::strategy {

// Where ranks post small entries for each other, to be matched by key and not by the order of calls. So they
// may post in different orders, and some may post what others do not.
//
// Each post is one asynchronous all-reduce with a row for each rank. A rank that needs more rows than it has
// entries to post sends blank ones. All ranks must have sent equally many before their next other collective,
// or that is reported as a mismatch.
class Board {
 public:
  // A point in the program, which all ranks count alike. Below 2^53, as rows are doubles.
  using Time = std::int64_t;

  struct Entry {
    double value = 0;
    double weight = 0;
    double batches = 0;
    double seconds = 0;
  };
  using Entries = std::vector<std::optional<Entry>>;  // by rank

  explicit Board(std::shared_ptr<group::Group> group);

  group::Group& group() const { return *group_; }

  // Does not wait. `purpose` is for errors.
  void post(Time time, std::string_view key, const Entry& entry, const std::string& purpose);

  // Waits until each rank has posted that entry, has gone past that time, or waits at that time itself.
  const Entries& read(Time time, std::string_view key, const std::string& purpose);

  void forget_before(Time time);

 private:
  void send(Time time, double key, const Entry& entry, const std::string& purpose);
  void receive();

  const std::shared_ptr<group::Group> group_;
  std::deque<std::pair<at::Tensor, group::WorkPtr>> in_flight_;
  std::map<std::pair<Time, double>, Entries> entries_;
  std::vector<Time> passed_;  // by rank: the time up to which it has nothing more to post
};

}  // namespace cgx::strategy
