#include "strategy/timing/links.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <iomanip>

#include "base/text.h"
#include "strategy/timing/breakdown.h"

namespace cgx::strategy {
namespace {

constexpr int kMostTurns = 15;  // so up to 16 hosts try every pair
constexpr std::int64_t kSmallestMessage = 1 << 18;
constexpr std::int64_t kLargestMessage = 1 << 25;
constexpr double kLongEnough = 0.15;

// The first ranks of two hosts. Both must make the same calls.
class HostPair {
 public:
  HostPair(c10d::ProcessGroup& group, int peer) : group_(group), peer_(peer) {}

  // The sender's best of three, until a message has been answered. The receiver learns it too.
  double seconds_for(std::int64_t bytes, bool sends) const {
    std::vector message = {at::zeros({bytes}, at::kByte)};
    std::vector answer = {at::zeros({1}, at::kDouble)};
    std::vector<double> seconds;
    for (int run = 0; run < 3; ++run) {
      const auto began = std::chrono::steady_clock::now();
      pass(message, sends);
      pass(answer, !sends);
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
    }
    answer[0].fill_(std::ranges::min(seconds));
    pass(answer, sends);
    return answer[0].item<double>();
  }

  // From the time that a larger message adds, so that neither latency nor a burst counts.
  double bits_a_second(bool sends) const {
    double before = seconds_for(kSmallestMessage, sends);
    for (std::int64_t bytes = 2 * kSmallestMessage;; bytes *= 2) {
      const double seconds = seconds_for(bytes, sends);
      if (bytes == kLargestMessage || seconds - before > kLongEnough / 2)
        return 8 * static_cast<double>(bytes) / 2 / std::max(seconds - before, seconds / 4);
      before = seconds;
    }
  }

 private:
  void pass(std::vector<at::Tensor>& tensors, bool sends) const {
    (sends ? group_.send(tensors, peer_, 0) : group_.recv(tensors, peer_, 0))->wait();
  }

  c10d::ProcessGroup& group_;
  const int peer_;
};

}  // namespace

// The hosts meet as in a round-robin tournament, so no host has two transfers at once.
std::string describe_slowest_link(const adapter::ProcessGroupPtr& process_group) {
  const std::shared_ptr<group::Group> group = adapter::group_of(*process_group);
  const control::Membership& membership = group->membership();
  const std::vector<std::vector<int>> hosts = membership.hosts();
  const int count = static_cast<int>(hosts.size());
  if (count == 1) return "";
  const auto leads = [&](const std::vector<int>& ranks) { return ranks[0] == membership.rank; };
  const int own = static_cast<int>(std::ranges::find_if(hosts, leads) - hosts.begin());
  const int turns = count - 1 + count % 2;

  // Each host's row has its slowest way out: the seconds for a bit, the round trip, and the other host.
  const at::Tensor table = at::zeros({count, 3}, at::kDouble);
  auto rows = table.accessor<double, 2>();
  for (int number = 0; number < std::min(turns, kMostTurns); ++number) {
    const int turn = number * turns / std::min(turns, kMostTurns);
    int other = own == turns ? turn : (2 * turn - own + 2 * turns) % turns;
    if (other == own) other = turns;
    if (own < count && other < count) {
      const HostPair pair(*process_group, hosts[other][0]);
      const double round_trip = pair.seconds_for(1, own < other);
      for (const bool sends : {own<other, own> other}) {
        const double seconds = 1 / pair.bits_a_second(sends);
        if (!sends || seconds < rows[own][0]) continue;
        std::ranges::copy(std::array<double, 3>{seconds, round_trip, 1.0 * other}, rows[own].data());
      }
    }
    group->all_reduce_exactly({at::zeros(1)}, {})->wait();
  }
  group->all_reduce_exactly({table}, {})->wait();

  const auto from = table.select(1, 0).argmax().item<int>();
  const auto name = [&](double host) { return membership.members[hosts[std::lround(host)][0]].host; };
  return concat("The slowest link is from ", name(from), " to ", name(rows[from][2]), ": ",
                std::setprecision(3), 1e-9 / rows[from][0], " Gbit/s over TCP, with a round trip of ",
                describe_seconds(rows[from][1]), ".",
                turns > kMostTurns ? concat(" Each host tried ", kMostTurns, " of the others.") : "");
}

}  // namespace cgx::strategy
