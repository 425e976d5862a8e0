#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/control/membership.h"
#include "ops/control/messages.h"
#include "ops/control/tree.h"

namespace cgx::control {

// A collective, as far as the ranks must agree on it.
struct Call {
  // Reduces one run of values into another of the same size. Runs on any thread, under the monitor's lock.
  using Fold = void (*)(std::span<std::byte> into, std::span<const std::byte> from);

  std::string text;               // for people, as in "all_reduce(SUM, float32[1000])"
  std::uint64_t fingerprint = 0;  // of what the text leaves out: a bucket's parameters, and the step
  std::uint64_t signature = 0;    // of all that the text shows, from typed fields
  // In an all-to-all, the values for each rank and from each rank.
  std::vector<std::int64_t> sent{};
  std::vector<std::int64_t> expected{};

  // For a call that its agreement carries. The values may also be contributed later, and empty ones leave
  // the others as they are.
  Fold fold = nullptr;
  std::optional<Blob> values{};
};

// The signature of the call that a rank makes when its run has failed. Its text is as in "ended with
// ValueError". If all ranks make it, they are still in step. Otherwise that failure is the group's fault.
inline constexpr std::uint64_t kFailureSignature = 1;

// Finds out whether all ranks make the same calls, which are numbered from 1.
//
// That is an all-reduce over the tree. A rank adds its children's tallies to its own call, and passes the sum
// to its parent. The roots exchange their sums, so each has the whole tally, and tell their children if it
// shows one call. The values of a small all-reduce make the same trip, and it then needs no other. They are
// folded in an order that the tree fixes, so all ranks get the same bits, in every run.
//
// A method that returns a cause has found a mismatch, and shows who called what. Those that take a peer's
// message throw MalformedRecord.
class Agreement {
 public:
  using Send = std::function<void(std::span<const int> peers, const ControlMessage&)>;

  Agreement(const Membership& membership, const Tree& tree, Send send);

  // All ranks have made the calls up to this one, and made them alike.
  std::uint64_t agreed() const { return agreed_; }

  // For how many calls a branch has sent its part.
  std::uint64_t calls_from(int peer) const;

  std::optional<Cause> record_own(Call call, std::uint64_t turn);
  std::optional<Cause> contribute(std::uint64_t call, Blob values);

  std::optional<Cause> record(int peer, Tally tally);
  void record(int peer, Agreed agreed);
  std::optional<Cause> record(const Splits& splits);

  // The reduced values of an agreed call that has a `fold`. Once for each.
  Blob take_result(std::uint64_t call);

 private:
  struct OwnCall {
    Call call;
    std::uint64_t turn;
  };

  std::optional<Cause> advance();
  bool all_have_tallies(const std::vector<int>& ranks);
  Tally take_tally(int rank);
  Tally tally_of(OwnCall& own) const;
  std::optional<Cause> find_failure(const std::vector<CallForm>& forms) const;
  std::optional<Cause> compare(const std::vector<CallForm>& forms) const;
  std::string show_calls(const std::vector<CallForm>& forms) const;
  void conclude(Blob values);
  void show_splits(std::uint64_t call);

  const Membership& membership_;
  const Tree& tree_;
  const Send send_;
  std::vector<int> upper_;  // the parent, or the other roots

  std::uint64_t agreed_ = 0;
  std::deque<OwnCall> own_;  // those not yet agreed
  std::size_t passed_ = 0;   // how many of them have gone up
  // By sender, until they are added. A root keeps its own here too.
  std::map<int, std::deque<Tally>> tallies_;
  std::map<int, std::uint64_t> calls_from_;
  std::map<std::uint64_t, Blob> results_;
  bool unbalanced_ = false;  // an all-to-all is, so nothing more is agreed
};

}  // namespace cgx::control
