// All that a rank reads from its peers' monitors: control messages, and what they are fed to.

#include <fuzzer/FuzzedDataProvider.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <stdexcept>

#include "base/record.h"
#include "ops/control/agreement.h"
#include "ops/control/bulletin.h"
#include "ops/control/gossip.h"
#include "ops/control/liveness.h"
#include "ops/control/messages.h"
#include "ops/control/transfers.h"

namespace cgx::control {
namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

void read_messages(const std::string& stream) {
  std::string_view bytes = stream;
  try {
    while (const auto message = take_record<ControlMessage>(bytes)) {
      const std::string again = to_record(*message);
      const bool has_values = std::holds_alternative<Tally>(*message) ||
                              std::holds_alternative<Agreed>(*message) ||
                              std::holds_alternative<Notes>(*message);
      require(has_values || again == printable(again, again.size()));
      require(again == to_record(from_record<ControlMessage>(again)));
    }
  } catch (const MalformedRecord&) {
    return;  // refused, which breaks the group
  }
}

void fold_bytes(std::span<std::byte> into, std::span<const std::byte> from) {
  for (std::size_t i = 0; i < into.size(); ++i) into[i] ^= from[i];
}

// Well-formed messages that say anything, in any order, between this rank's own calls.
void act_on_messages(FuzzedDataProvider input) {
  // Ranks 0 and 1 are roots, and rank 2 hangs below rank 0.
  const Membership membership{"1", false, input.ConsumeIntegralInRange(0, 2), {{0, "a"}, {1, "b"}, {2, "a"}}};
  const Tree tree(membership);
  Agreement agreement(membership, tree, [](std::span<const int>, const ControlMessage&) {});
  Bulletin bulletin(membership, tree, [](std::span<const int>, const ControlMessage&) {});
  TransferMatcher transfers(membership);
  WaitForGraph waits;
  Gossip gossip(membership, tree);
  Liveness liveness(membership, tree, Duration(5000));
  Duration now{};
  const auto number = [&] {
    return input.ConsumeBool() ? input.ConsumeIntegral<std::int64_t>() : input.ConsumeIntegralInRange(-1, 3);
  };
  const auto count = [&] { return static_cast<std::uint64_t>(number()); };
  const auto rank = [&] { return static_cast<int>(number()); };
  const auto ranks = [&] { return RankList{{rank()}, rank()}; };
  const auto values = [&] { return Blob(input.ConsumeIntegralInRange(0, 2)); };
  while (input.remaining_bytes() > 0) {
    const int peer = (membership.rank + input.ConsumeIntegralInRange(1, 2)) % 3;
    const std::string text = input.ConsumeRandomLengthString(2);
    const std::array<std::function<void()>, 15> actions = {
        [&] {
          bulletin.record(peer, {{count(), {count(), count()}},
                                 {{rank(), {count(), count()}, number(), count(), values()}}});
        },
        [&] { bulletin.ask(bulletin.post(text, number(), values())); },
        [&] { bulletin.note_call(); },
        [&] {
          agreement.record(peer, Tally{{{count(), count(), count(), text, ranks()}}, count(), values()});
        },
        [&] { agreement.record(peer, Agreed{values()}); },
        [&] {
          agreement.record(Splits{count(), rank(), {number(), number(), number()}});
        },
        [&] {
          agreement.record_own({text, 0, count(), {0, 1, 1}, {0, 1, 1}}, count());
        },
        [&] { agreement.record_own({.text = text, .fold = fold_bytes, .values = values()}, count()); },
        [&] {
          transfers.record_send({number(), peer, text});
        },
        [&] {
          transfers.record_receive({number(), peer == 1 ? peer : Transfer::kAnyPeer, text});
        },
        [&] {
          waits.hear(rank(), {count(), rank(), count(), text, count()});
        },
        [&] { waits.wait_for(peer, text, count()); },
        [&] {
          gossip.record(peer, {{count(), ranks(), count()}, {rank()}});
        },
        [&] { liveness.heard(peer, now); },
        [&] {
          liveness.record({rank(), static_cast<Presence>(count() % 5), count(), text}, now);
        }};
    try {
      actions[input.ConsumeIntegralInRange<std::size_t>(0, actions.size() - 1)]();
    } catch (const MalformedRecord&) {
      return;
    }
    now += Duration(200);
    transfers.check();
    waits.find_deadlock(membership.rank);
    gossip.heartbeat_for(peer, agreement.agreed(), waits.own());
    if (const auto laggards = gossip.short_of(agreement.agreed() + 1)) membership.describe(laggards->ranks);
    for (const PresenceChanged& news : liveness.observe(now)) liveness.record(news, now);
    liveness.check({"call", Duration(9000), agreement.agreed() + 1}, {}, now);
    liveness.check_members({0, 1}, false, now);
  }
}

}  // namespace
}  // namespace cgx::control

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  cgx::control::read_messages(std::string(bytes));
  // Random bytes seldom get past a record's size and version.
  cgx::control::read_messages(cgx::concat(size + 2, " ", cgx::kProtocolVersion, " ", bytes));
  cgx::control::act_on_messages({data, size});
  return 0;
}
