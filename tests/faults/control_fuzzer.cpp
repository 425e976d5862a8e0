// All that a rank reads from its peers' monitors and from the store: cards, notes, and what notes are fed to.

#include <fuzzer/FuzzedDataProvider.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <stdexcept>

#include "ops/control/agreement.h"
#include "ops/control/card.h"
#include "ops/control/deadlocks.h"
#include "ops/control/liveness.h"
#include "ops/control/note.h"
#include "ops/control/transfers.h"

namespace cgx::control {
namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

void read_card(std::string_view bytes) {
  static const std::string valid = Card::make("terms", {"127.0.0.1", 1}).serialize();
  const std::string version = valid.substr(0, valid.find('\n') + 1);
  for (const std::string& text : {std::string(bytes), version + std::string(bytes)}) {
    Card card;
    try {
      card = Card::parse(text);
    } catch (const std::runtime_error&) {
      continue;
    }
    require(card.token.size() == Card::kTokenLength && card.endpoint.port > 0 &&
            card.host == printable(card.host));
  }
}

void read_notes(std::string_view bytes) {
  try {
    while (const std::optional<Note> note = take_note(bytes)) {
      require(note->text == printable(note->text));
      std::string again;
      append(*note, again);
      std::string_view unread = again;
      const std::optional<Note> copy = take_note(unread);
      require(copy && copy->text == note->text && unread.empty());
    }
  } catch (const std::runtime_error&) {
    return;  // refused, which breaks the group
  }
}

// Well-formed notes that say anything, in any order, between this rank's own calls.
void act_on_notes(FuzzedDataProvider input) {
  const Membership membership{"1", false, 0, {{0}, {1}, {2}}};
  CallOrder order;
  Agreement agreement(membership, order);
  Transfers transfers(membership);
  Deadlocks deadlocks;
  Liveness liveness(membership, Liveness::Time(5000), true);
  Liveness::Time now{};
  const auto number = [&] {
    return input.ConsumeBool() ? input.ConsumeIntegral<std::int64_t>() : input.ConsumeIntegralInRange(-1, 3);
  };
  while (input.remaining_bytes() > 0) {
    const int peer = input.ConsumeIntegralInRange(1, 2);
    Note note{.sent = number(), .expected = number(), .text = input.ConsumeRandomLengthString(2)};
    for (std::uint64_t* field : {&note.calls, &note.position, &note.fingerprint}) *field = number();
    const std::array<std::function<void()>, 9> actions = {
        [&] { agreement.record(peer, note); },
        [&] {
          agreement.record_own({note.text, 0, {0, 1, 1}, {0, 1, 1}}, order.record(note.text));
        },
        [&] {
          transfers.record_send({note.sent, peer, note.text});
        },
        [&] {
          transfers.record_receive({note.sent, peer == 1 ? peer : Transfer::kAnyPeer, note.text});
        },
        [&] {
          deadlocks.hear(peer, {note.position, note.expected, note.fingerprint, note.text});
        },
        [&] { deadlocks.stand_still(peer, note.text, Liveness::Time(200)); },
        [&] { liveness.reached(peer, note.calls); },
        [&] { liveness.said_goodbye(peer, note.text); },
        [&] { liveness.disconnected(peer, now); }};
    actions[input.ConsumeIntegralInRange<std::size_t>(0, actions.size() - 1)]();
    now += Liveness::Time(200);
    transfers.check();
    deadlocks.find(0);
    liveness.check({"call", Liveness::Time(9000), agreement.agreed() + 1}, {}, now);
    liveness.check_members({0, 1}, false, now);
  }
}

}  // namespace
}  // namespace cgx::control

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  cgx::control::read_card(bytes);
  cgx::control::read_notes(bytes);
  cgx::control::act_on_notes({data, size});
  return 0;
}
