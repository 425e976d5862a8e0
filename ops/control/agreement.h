#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "ops/control/call_order.h"
#include "ops/control/membership.h"
#include "ops/control/note.h"

namespace cgx::control {

// A collective, as far as the ranks must agree on it.
struct Call {
  std::string text;               // as in "all_reduce(SUM, float32[1000])"
  std::uint64_t fingerprint = 0;  // of what is too long for the text
  std::uint64_t signature = 0;    // of all that the text shows
  // In an all-to-all, the values for each rank and from each rank.
  std::vector<std::int64_t> sent{};
  std::vector<std::int64_t> expected{};
};

// Compares this rank's calls with those that its peers announce. Calls are numbered from 1.
// A method that returns text has found a disagreement, and the text shows who called what.
class Agreement {
 public:
  Agreement(const Membership& membership, const CallOrder& order)
      : membership_(membership), order_(order), theirs_(membership.size()) {}

  // All ranks have made the calls up to this one, and made them alike.
  std::uint64_t agreed() const { return agreed_; }

  std::optional<std::string> record_own(Call call, std::uint64_t position);
  std::optional<std::string> record(int peer, Note call);

 private:
  struct OwnCall {
    Call call;
    std::uint64_t position;
  };

  std::optional<std::string> advance();
  std::optional<std::string> compare(int peer) const;
  std::string show_calls(const std::string& problem) const;

  const Membership& membership_;
  const CallOrder& order_;
  std::uint64_t agreed_ = 0;
  std::deque<OwnCall> own_;  // both hold only the calls that are not yet agreed
  std::vector<std::deque<Note>> theirs_;
  int peers_ahead_ = 0;  // those with a call in `theirs_`
};

}  // namespace cgx::control
