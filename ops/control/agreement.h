#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "ops/control/call_order.h"
#include "ops/control/membership.h"
#include "ops/control/messages.h"

namespace cgx::control {

// A collective, as far as the ranks must agree on it.
struct Call {
  std::string text;               // for people, as in "all_reduce(SUM, float32[1000])"
  std::uint64_t fingerprint = 0;  // of what the text leaves out: a bucket's parameters, and the step
  std::uint64_t signature = 0;    // of all that the text shows, from typed fields
  // In an all-to-all, the values for each rank and from each rank.
  std::vector<std::int64_t> sent{};
  std::vector<std::int64_t> expected{};
};

// The signature of the call that a rank makes when its run has failed. Its text is as in "ended with
// ValueError". If all ranks make it, they are still in step. Otherwise that failure is the group's fault.
inline constexpr std::uint64_t kFailureSignature = 1;

// Compares this rank's calls with those that its peers announce. Calls are numbered from 1.
// A method that returns a cause has found a mismatch, and shows who called what.
class Agreement {
 public:
  Agreement(const Membership& membership, const CallOrder& order)
      : membership_(membership), order_(order), theirs_(membership.size()) {}

  // All ranks have made the calls up to this one, and made them alike.
  std::uint64_t agreed() const { return agreed_; }

  std::optional<Cause> record_own(Call call, std::uint64_t position);
  std::optional<Cause> record(int peer, CallMade call);

 private:
  struct OwnCall {
    Call call;
    std::uint64_t position;
  };

  std::optional<Cause> advance();
  std::optional<Cause> find_failure() const;
  std::optional<std::string> compare(int peer) const;
  std::string show_calls() const;

  const Membership& membership_;
  const CallOrder& order_;
  std::uint64_t agreed_ = 0;
  std::deque<OwnCall> own_;  // both hold only the calls that are not yet agreed
  std::vector<std::deque<CallMade>> theirs_;
  int peers_ahead_ = 0;  // those with a call in `theirs_`
};

}  // namespace cgx::control
