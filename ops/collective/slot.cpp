#include "ops/collective/slot.h"

#include <algorithm>

namespace cgx::collective {

Schedule Schedule::for_gpu(const Topology& topology, codec::Form offer_form, bool is_serial,
                           std::int64_t scratch_bytes) {
  // Raw offers take nearly all the memory. A third of their size holds them packed, at 8 bits too.
  const bool offers_raw = !topology.is_flat() && offer_form == codec::Form::kRaw;
  Schedule schedule{{(offers_raw ? 3 : 64) * scratch_bytes, scratch_bytes}, offer_form, is_serial};
  schedule.fit(topology, scratch_bytes - scratch_bytes / 16);  // the rest is for the strategy's small tensors
  return schedule;
}

std::size_t Schedule::offer_bytes(const Topology& topology) const {
  if (topology.is_flat()) return 0;
  return aligned(offer_form == codec::Form::kRaw ? limits.raw_bytes : limits.packed_bytes);
}

std::size_t Schedule::outbox_bytes(const Topology& topology) const {
  const std::size_t packed = aligned(limits.packed_bytes);
  return is_serial ? std::max(packed, offer_bytes(topology)) : 2 * packed + offer_bytes(topology);
}

std::size_t Schedule::inbox_bytes(const Topology& topology) const {
  return offer_bytes(topology) + limits.packed_bytes / topology.smallest_host();
}

void Schedule::fit(const Topology& topology, std::int64_t scratch_bytes) {
  constexpr SegmentLimits kOneBlock = {4 * kMaxBlockSize, kMaxBlockSize + 64};
  const auto needed = static_cast<double>(slots() * (outbox_bytes(topology) + inbox_bytes(topology)));
  const auto lower = [&](std::int64_t& bytes, std::int64_t least) {
    const double scaled =
        static_cast<double>(bytes) * std::min(1.0, static_cast<double>(scratch_bytes) / needed);
    bytes = std::max(least, static_cast<std::int64_t>(scaled) / kAlignment * kAlignment);
  };
  // The raw size costs memory only where neighbours exchange raw values.
  if (!topology.is_flat() && offer_form == codec::Form::kRaw) lower(limits.raw_bytes, kOneBlock.raw_bytes);
  lower(limits.packed_bytes, kOneBlock.packed_bytes);
}

Slot::Messages Slot::Port::place(std::span<const Plan::PlannedMessage> planned, std::byte* buffer) {
  messages_.clear();
  for (const Plan::PlannedMessage& each : planned)
    messages_.push_back({each.peer, buffer + each.offset, each.size});
  return messages_;
}

void Slot::Port::open(const Plan::Exchange& exchange, Pattern pattern, std::byte* from, std::byte* into) {
  exchange_ = &exchange;
  pattern_ = pattern;
  from_ = from;
  into_ = into;
  if (pattern == Pattern::kMessages) channel_->expect(place(exchange.receives, into));
}

void Slot::Port::send() {
  if (pattern_ == Pattern::kMessages) return channel_->send(place(exchange_->sends, from_));
  if (exchange_->sends.empty()) return;  // a level of one rank
  auto& collectives = dynamic_cast<transport::StreamTransport&>(transport_);
  if (pattern_ == Pattern::kAllToAll) return collectives.all_to_all(from_, into_, exchange_->stride);
  collectives.all_gather(into_, exchange_->stride);
}

Slot::Messages Slot::Port::receive() {
  return pattern_ == Pattern::kMessages ? channel_->receive() : place(exchange_->receives, into_);
}

Slot::Slot(const Topology& topology, const Links& links, const Schedule& schedule, int number,
           std::byte* outbox)
    : topology_(topology),
      schedule_(schedule),
      device_(*links.device),
      totals_(outbox),
      host_sums_(totals_ + (schedule.is_serial ? 0 : aligned(schedule.limits.packed_bytes))),
      offers_(host_sums_ + (host_sums_ - totals_)),
      inbox_bytes_(schedule.inbox_bytes(topology)),
      inbox_(device_.allocate(inbox_bytes_)),
      offer_port_(*links.within_host, number * kChannels),
      host_sum_port_(*links.between_hosts, number * kChannels + 1),
      total_port_(*links.between_hosts, number * kChannels + 2),
      relay_port_(*links.within_host, number * kChannels + 3),
      plan_(topology, schedule.offer_form) {}

void Slot::open(const Reduction& reduction, std::span<const Slice> slices) {
  reduction_ = &reduction;
  plan_.assign(slices, reduction.dtype, schedule_.is_serial ? schedule_.limits : SegmentLimits());
  const auto scatters = plan_.is_padded() ? Port::Pattern::kAllToAll : Port::Pattern::kMessages;
  const auto gathers = plan_.is_padded() ? Port::Pattern::kAllGather : Port::Pattern::kMessages;
  const std::size_t offers = topology_.is_flat() ? 0 : topology_.neighbours().size() * plan_.offers().stride;
  const std::size_t needed = offers + topology_.host_count() * plan_.host_sums().stride;
  if (needed > inbox_bytes_) {  // only with huge blocks: see Segmenter
    inbox_.reset();
    inbox_ = device_.allocate(inbox_bytes_ = needed);
  }
  offer_port_.open(plan_.offers(), scatters, offers_, inbox_.get());
  host_sum_port_.open(plan_.host_sums(), scatters, host_sums_, inbox_.get() + offers);

  std::byte* const our_part = totals_ + plan_.offset(topology_.part());
  total_port_.open(plan_.totals(), gathers, our_part, our_part);
  relay_port_.open(plan_.relays(), gathers, totals_, totals_);
}

void Slot::flush() {
  if (reduction_ == nullptr) return;
  for (const Port* port : {&offer_port_, &host_sum_port_, &total_port_, &relay_port_}) (*port)->flush();
  reduction_ = nullptr;
}

void Slot::combine(const ShardRange& shards, const ShardRange& except, float divisor,
                   const codec::Destination& destination) {
  const bool whole = except.begin == except.end;
  const auto before = plan_.pieces({shards.begin, whole ? shards.end : except.begin});
  const auto after = plan_.pieces({whole ? shards.end : except.end, shards.end});
  pieces_.assign(before.begin(), before.end());
  pieces_.insert(pieces_.end(), after.begin(), after.end());
  if (!pieces_.empty()) device_.combine(pieces_, reduction_->dtype, sources_, divisor, destination);
}

std::uint64_t Slot::seed(Stage stage, int sender) const {
  return codec::mix(codec::mix(reduction_->seed, static_cast<std::uint64_t>(stage)), sender);
}

}  // namespace cgx::collective
