// The second half of the all-reduce: the owners' totals reach every rank, quantized once. Every rank, the
// owner too, decodes the same bytes, so all end with the same bits.

#include "ops/collective/slot.h"

namespace cgx::collective {

// Sends the totals that we own to the partners.
void Slot::share() {
  const ShardRange owned = topology_.owned();
  total_port_.send();
  if (!schedule_.is_serial) decode(owned, {}, totals_ + plan_.offset(owned));
}

// Passes the totals of our whole part on to the neighbours.
void Slot::relay() {
  const Messages messages = total_port_.receive();
  relay_port_.send();
  if (!schedule_.is_serial) decode(messages, plan_.totals(), topology_.part(), topology_.owned());
  total_port_->release();
}

// Takes the neighbours' parts.
void Slot::finish() {
  const Messages messages = relay_port_.receive();
  if (schedule_.is_serial) {
    decode(topology_.all(), {}, totals_);
  } else {
    decode(messages, plan_.relays(), topology_.all(), topology_.part());
  }
  relay_port_->release();
}

// Messages that have arrived in our own buffer are decoded together, and lent ones each where it lies.
void Slot::decode(Messages messages, const Plan::Exchange& exchange, const ShardRange& shards,
                  const ShardRange& except) {
  std::byte* const buffer = totals_ + plan_.offset(shards);
  if (!messages.empty() && messages[0].data == buffer + exchange.receives[0].offset) {
    return decode(shards, except, buffer);
  }
  for (std::size_t i = 0; i < messages.size(); ++i) decode(exchange.receives[i].shards, {}, messages[i].data);
}

void Slot::decode(const ShardRange& shards, const ShardRange& except, const std::byte* packed) {
  sources_.assign({{codec::Form::kPacked, packed, plan_.offset(shards), seed(Stage::kTotal, 0)}});
  combine(shards, except, 1, tensor());
}

}  // namespace cgx::collective
