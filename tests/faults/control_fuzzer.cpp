// All that a rank reads from its peers' monitors: control messages, and what they are fed to.

#include <fuzzer/FuzzedDataProvider.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <stdexcept>

#include "base/record.h"
#include "ops/control/agreement.h"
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
      require(again == printable(again, again.size()) &&
              again == to_record(from_record<ControlMessage>(again)));
    }
  } catch (const MalformedRecord&) {
    return;  // refused, which breaks the group
  }
}

// Well-formed messages that say anything, in any order, between this rank's own calls.
void act_on_messages(FuzzedDataProvider input) {
  const Membership membership{"1", false, 0, {{0}, {1}, {2}}};
  CallOrder order;
  Agreement agreement(membership, order);
  TransferMatcher transfers(membership);
  WaitForGraph waits;
  Liveness liveness(membership, Duration(5000), true);
  Duration now{};
  const auto number = [&] {
    return input.ConsumeBool() ? input.ConsumeIntegral<std::int64_t>() : input.ConsumeIntegralInRange(-1, 3);
  };
  while (input.remaining_bytes() > 0) {
    const int peer = input.ConsumeIntegralInRange(1, 2);
    CallMade call{.sent = number(), .expected = number(), .text = input.ConsumeRandomLengthString(2)};
    for (std::uint64_t* field : {&call.number, &call.position, &call.signature, &call.fingerprint})
      *field = number();
    const std::array<std::function<void()>, 9> actions = {
        [&] { agreement.record(peer, call); },
        [&] {
          agreement.record_own({call.text, 0, call.signature, {0, 1, 1}, {0, 1, 1}},
                               order.record(call.signature));
        },
        [&] {
          transfers.record_send({call.sent, peer, call.text});
        },
        [&] {
          transfers.record_receive({call.sent, peer == 1 ? peer : Transfer::kAnyPeer, call.text});
        },
        [&] {
          waits.hear(peer, {call.position, static_cast<int>(call.expected), call.fingerprint, call.text});
        },
        [&] { waits.wait_for(peer, call.text); },
        [&] { liveness.reached(peer, call.number); },
        [&] { liveness.said_goodbye(peer, call.text); },
        [&] { liveness.disconnected(peer, now); }};
    actions[input.ConsumeIntegralInRange<std::size_t>(0, actions.size() - 1)]();
    now += Duration(200);
    transfers.check();
    waits.find_deadlock(0);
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
