#include "ops/control/handshake.h"

#include <poll.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <system_error>
#include <thread>

#include "base/log.h"
#include "ops/control/card.h"
#include "ops/control/interrupts.h"

namespace cgx::control {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using namespace std::chrono_literals;

// Once its card is in the store, a rank answers and calls within moments.
constexpr milliseconds kConnectTimeout = 60s;

// A caller's first bytes: the token on our card, and its rank.
constexpr std::size_t kHelloBytes = Card::kTokenLength + sizeof(int);

std::string key_of(int rank) {
  return "cgx/card/" + std::to_string(rank);
}

class Rendezvous {
 public:
  Rendezvous(Store& store, Membership membership, milliseconds timeout, Process& process)
      : store_(store),
        process_(process),
        membership_(std::move(membership)),
        timeout_(timeout),
        sockets_(membership_.size()) {}

  Connections run(const std::string& terms) {
    const std::string address = gloo_address();
    listener_ = Socket::listen({address, 0});
    store_.set(key_of(membership_.rank), Card::make(terms, {address, listener_.port()}).serialize());
    await_cards();
    read_cards();
    check_cards();
    call_lower_ranks();
    answer_higher_ranks();

    await_greetings();
    // A rank greets only after it has read the cards, so nobody needs ours any more.
    store_.erase(key_of(membership_.rank));
    return {std::move(membership_), std::move(sockets_), cards_[0].token};
  }

 private:
  template <typename IsMissing>
  std::string describe_those(IsMissing is_missing) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < membership_.size(); ++rank) {
      if (rank != membership_.rank && is_missing(rank)) ranks.push_back(rank);
    }
    return membership_.describe(ranks);
  }

  void throw_if_hopeless() const {
    if (interrupt_count() != interrupts_) throw std::runtime_error("interrupted by SIGINT");
    if (const auto cause = process_.check_members(membership_.global_ranks(), false))
      throw std::runtime_error(*cause);
  }

  std::vector<std::string> keys() const {
    std::vector<std::string> keys(membership_.size());
    for (int rank = 0; rank < membership_.size(); ++rank) keys[rank] = key_of(rank);
    return keys;
  }

  // An absent rank may be waiting for this one elsewhere.
  void look_for_deadlock(int absent, milliseconds elapsed) {
    process_.deadlocks().stand_still(membership_.members[absent].global_rank,
                                     membership_.describe(membership_.rank) + " waits for " +
                                         membership_.describe(absent) + " to create " +
                                         membership_.describe_group(),
                                     elapsed);
    process_.break_if_deadlocked(membership_.members[membership_.rank].global_rank);
  }

  void await_cards() {
    const auto is_absent = [this](int rank) { return !store_.has({key_of(rank)}); };
    const auto absent = [&] { return describe_those(is_absent); };
    const std::unique_ptr<Deadlocks, void (*)(Deadlocks*)> moving_on(&process_.deadlocks(),
                                                                     [](Deadlocks* own) { own->move_on(); });
    const std::vector<std::string> all_keys = keys();
    int first_absent = 0;
    const Clock::time_point start = Clock::now();
    for (milliseconds next_log = 20s; !store_.has(all_keys);) {
      const auto waited = std::chrono::duration_cast<milliseconds>(Clock::now() - start);
      throw_if_hopeless();
      if (waited > timeout_) {
        throw std::runtime_error("the timeout of " + describe(timeout_) + " ran out while waiting for " +
                                 absent() + ". Every rank must create the same groups in the same order");
      }
      if (waited > next_log) {
        log_line("waiting for " + absent() + " to join " + membership_.describe_group());
        next_log *= 2;
      }
      const auto nap = std::clamp<milliseconds>(waited / 8, 1ms, 200ms);
      if (waited > 200ms) {
        while (first_absent < membership_.size() && !is_absent(first_absent)) ++first_absent;
        if (first_absent < membership_.size()) look_for_deadlock(first_absent, nap);
      }
      std::this_thread::sleep_for(nap);
    }
  }

  void read_cards() {
    for (const std::string& bytes : store_.get(keys())) {
      const auto rank = static_cast<int>(cards_.size());
      try {
        cards_.push_back(Card::parse(bytes));
      } catch (const std::runtime_error& error) {
        throw std::runtime_error(membership_.describe(rank) + " " + error.what());
      }
      membership_.members[rank].host = cards_[rank].host;
      membership_.members[rank].machine = cards_[rank].machine;
    }
  }

  // Every rank sees the same cards, so all of them refuse alike.
  void check_cards() const {
    const bool one_machine =
        std::ranges::all_of(cards_, [&](const Card& card) { return card.machine == cards_[0].machine; });
    const bool all_loopback =
        std::ranges::all_of(cards_, [](const Card& card) { return card.endpoint.is_loopback(); });
    for (int rank = 0; rank < membership_.size(); ++rank) {
      if (cards_[rank].terms != cards_[0].terms) throw std::runtime_error(disagreement(rank));
      if (cards_[rank].endpoint.is_loopback() &&
          (!one_machine || (!all_loopback && membership_.hosts().size() > 1))) {
        throw std::runtime_error(unreachable(rank, "its address is " + cards_[rank].endpoint.address));
      }
    }
  }

  // Terms give the group and then the settings, which are of no interest if the groups differ.
  std::string disagreement(int rank) const {
    const auto group_of = [this](int member) {
      return cards_[member].terms.substr(0, cards_[member].terms.find(" and "));
    };
    const bool same_group = group_of(rank) == group_of(0);
    const auto line = [&](int member) {
      return "\n  " + membership_.describe(member) + " has " +
             (same_group ? cards_[member].terms : group_of(member));
    };
    return "the ranks disagree:" + line(0) + line(rank) +
           (same_group ? "\nGive all ranks the same CGX_ variables"
                       : "\nEvery rank must create the same groups in the same order");
  }

  std::string unreachable(int rank, const std::string& reason) const {
    return membership_.describe(rank) + " cannot be reached: " + reason +
           ". Set GLOO_SOCKET_IFNAME to the interface that connects the hosts, or mend /etc/hosts if it "
           "gives the host's name a loopback address";
  }

  void greet(int rank, const Socket& socket) const {
    const std::string_view own_rank(reinterpret_cast<const char*>(&membership_.rank), sizeof(int));
    socket.write(cards_[rank].token + std::string(own_rank));
  }

  // Returns -1 for a stranger.
  int rank_in(const std::string& hello) const {
    if (hello.size() < kHelloBytes || !hello.starts_with(cards_[membership_.rank].token)) return -1;
    int rank = 0;
    std::memcpy(&rank, hello.data() + Card::kTokenLength, sizeof rank);
    return rank >= 0 && rank < membership_.size() ? rank : -1;
  }

  void call_lower_ranks() {
    for (int rank = 0; rank < membership_.rank; ++rank) {
      try {
        sockets_[rank] = Socket::connect(cards_[rank].endpoint, std::min(timeout_, kConnectTimeout));
      } catch (const std::system_error& error) {
        throw std::runtime_error(unreachable(rank, error.what()));
      }
      greet(rank, sockets_[rank]);
    }
  }

  // A stranger that connects and says nothing, or something else, holds nobody up.
  void answer_higher_ranks() {
    const auto is_missing = [this](int rank) { return !sockets_[rank]; };
    const Clock::time_point deadline = Clock::now() + std::min(timeout_, kConnectTimeout);
    std::list<std::pair<Socket, std::string>> callers;
    for (int missing = membership_.size() - 1 - membership_.rank; missing > 0;) {
      throw_if_hopeless();
      if (Clock::now() > deadline) {
        throw std::runtime_error(
            unreachable(membership_.rank, "no call came from " + describe_those(is_missing)));
      }
      std::vector<pollfd> readable = {{listener_.descriptor(), POLLIN, 0}};
      for (const auto& caller : callers) readable.push_back({caller.first.descriptor(), POLLIN, 0});
      poll(readable.data(), readable.size(), 100);
      if (Socket socket = listener_.accept()) callers.emplace_back(std::move(socket), "");
      callers.remove_if([&](auto& caller) {
        auto& [socket, hello] = caller;
        if (socket.read(hello, kHelloBytes - hello.size()) && hello.size() < kHelloBytes) return false;
        if (const int rank = rank_in(hello); rank > membership_.rank && !sockets_[rank]) {
          greet(rank, socket);
          sockets_[rank] = std::move(socket);
          --missing;
        }
        return true;
      });
    }
  }

  void await_greetings() {
    const Clock::time_point deadline = Clock::now() + std::min(timeout_, kConnectTimeout);
    for (int rank = 0; rank < membership_.rank; ++rank) {
      std::string hello;
      while (sockets_[rank].read(hello, kHelloBytes - hello.size()) && hello.size() < kHelloBytes &&
             Clock::now() < deadline) {
        throw_if_hopeless();
        pollfd readable{sockets_[rank].descriptor(), POLLIN, 0};
        poll(&readable, 1, 100);
      }
      if (rank_in(hello) != rank) throw std::runtime_error(membership_.describe(rank) + " did not answer");
    }
  }

  Store& store_;
  Process& process_;
  Membership membership_;
  const milliseconds timeout_;
  const unsigned interrupts_ = interrupt_count();
  Socket listener_;
  std::vector<Card> cards_;
  std::vector<Socket> sockets_;
};

}  // namespace

Connections connect_members(Store& store, Membership membership, const std::string& terms,
                            milliseconds timeout, Process& process) {
  return Rendezvous(store, std::move(membership), timeout, process).run(terms);
}

}  // namespace cgx::control
