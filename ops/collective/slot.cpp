#include "ops/collective/slot.h"

#include <algorithm>
#include <bit>

namespace cgx::collective {
namespace {

using codec::Form;
using transport::Message;

constexpr std::size_t aligned(std::size_t bytes) {
  return (bytes + 63) / 64 * 64;
}

// A host's sum travels divided by this. That loses nothing and keeps it within the range of its dtype.
float weight_of(int host_size) {
  return static_cast<float>(std::bit_ceil(static_cast<unsigned>(host_size)));
}

}  // namespace

void Slot::Exchange::add(int peer, std::byte* data, std::size_t size) {
  if (size > 0) messages.push_back({peer, data, size});
}

void Slot::Exchange::add_incoming(int peer, std::byte* data, std::size_t size, const ShardRange& shards) {
  add(peer, data, size);
  if (size > 0) expected.push_back(shards);
}

void Slot::Exchange::expect() {
  channel->expect(messages);
  messages.clear();
}

void Slot::Exchange::send() {
  channel->send(messages);
  messages.clear();
}

std::size_t Slot::outbox_bytes(const Topology& topology, const SegmentLimits& limits) {
  const std::size_t offers = topology.is_flat() ? 0 : std::max(limits.raw_bytes, limits.packed_bytes);
  return 2 * aligned(limits.packed_bytes) + aligned(offers);
}

Slot::Slot(const Topology& topology, const Links& links, const SegmentLimits& limits, int number,
           std::byte* outbox)
    : topology_(topology),
      device_(*links.device),
      offer_form_(links.compress_within_host ? Form::kPacked : Form::kRaw),
      totals_(outbox),
      host_sums_(totals_ + aligned(limits.packed_bytes)),
      offers_(host_sums_ + aligned(limits.packed_bytes)) {
  offered_.channel = links.within_host->open(number * kChannels);
  scattered_.channel = links.between_hosts->open(number * kChannels + 1);
  reduced_.channel = links.between_hosts->open(number * kChannels + 2);
  relayed_.channel = links.within_host->open(number * kChannels + 3);
}

void Slot::open(const Reduction& reduction, std::span<const Slice> slices) {
  reduction_ = &reduction;
  layout_.assign(topology_, slices, reduction.dtype);
  for (Exchange* exchange : {&offered_, &scattered_, &reduced_, &relayed_}) exchange->expected.clear();
  expect_contributions();
  expect_totals();
}

void Slot::expect_contributions() {
  const ShardRange owned = topology_.owned();
  const std::size_t offer_bytes = layout_.size(topology_.part(), offer_form_);
  const std::size_t host_stride = aligned(packed_size(owned));
  const std::size_t needed =
      (topology_.neighbours().size() - 1) * aligned(offer_bytes) + (topology_.host_count() - 1) * host_stride;
  if (needed > inbox_bytes_) {
    inbox_.reset();
    inbox_bytes_ = needed + needed / 8;
    inbox_ = device_.allocate(inbox_bytes_);
  }

  std::byte* next = inbox_.get();
  for (const auto& neighbour : topology_.neighbours()) {
    if (neighbour.rank == topology_.rank()) continue;
    offered_.add(neighbour.rank, next, offer_bytes);
    next += aligned(offer_bytes);
  }
  offered_.expect();

  // A host's messages lie side by side, so that together they are one source.
  for (const auto& partner : topology_.partners()) {
    std::byte* from_host = next + (partner.host - (partner.host > topology_.host() ? 1 : 0)) * host_stride;
    scattered_.add(partner.rank, from_host + packed_size({owned.begin, partner.ours.begin}),
                   packed_size(partner.ours));
  }
  scattered_.expect();
}

void Slot::expect_totals() {
  for (const auto& partner : topology_.partners()) {
    const ShardRange shards = partner.theirs;
    reduced_.add_incoming(partner.rank, packed_in(totals_, shards), packed_size(shards), shards);
  }
  reduced_.expect();
  for (const auto& [rank, part] : topology_.neighbours()) {
    if (rank == topology_.rank()) continue;
    relayed_.add_incoming(rank, packed_in(totals_, part), packed_size(part), part);
  }
  relayed_.expect();
}

void Slot::offer() {
  sources_.assign({{.form = Form::kTensor, .data = reduction_->data}});
  const codec::Destination offers{offer_form_, offers_, 0, seed(Stage::kOffer, topology_.rank())};
  combine({0, topology_.part().begin}, 1, offers);
  combine({topology_.part().end, topology_.shard_count()}, 1, offers);
  for (const auto& [rank, part] : topology_.neighbours()) {
    if (rank == topology_.rank()) continue;
    offered_.add(rank, offers_ + layout_.offset(part, offer_form_), layout_.size(part, offer_form_));
  }
  offered_.send();
}

void Slot::scatter() {
  neighbours_values_ = offered_.channel->receive();
  sources_.clear();
  add_host_sources();
  combine(topology_.delegated(), weight_of(topology_.size_of_host(topology_.host())),
          {Form::kPacked, host_sums_, 0, seed(Stage::kScatter, topology_.host())});
  for (const auto& partner : topology_.partners()) {
    scattered_.add(partner.rank, packed_in(host_sums_, partner.theirs), packed_size(partner.theirs));
  }
  scattered_.send();
}

void Slot::reduce() {
  const ShardRange owned = topology_.owned();
  const std::span<const Message> host_sums = scattered_.channel->receive();
  if (packed_size(owned) > 0) {
    sources_.clear();
    auto message = host_sums.begin();
    for (int host = 0; host < topology_.host_count(); ++host) {
      if (host == topology_.host()) {
        add_host_sources();
        continue;
      }
      sources_.push_back({Form::kPacked, message->data, layout_.offset(owned, Form::kPacked),
                          seed(Stage::kScatter, host), weight_of(topology_.size_of_host(host))});
      for (std::size_t bytes = 0; bytes < packed_size(owned); ++message) bytes += message->size;
    }
    combine(owned, reduction_->divisor, {Form::kPacked, totals_, 0, seed(Stage::kTotal, 0)});
  }
  offered_.channel->release();
  scattered_.channel->release();
  for (const auto& partner : topology_.partners()) {
    reduced_.add(partner.rank, packed_in(totals_, partner.ours), packed_size(partner.ours));
  }
  reduced_.send();
  decode(owned, packed_in(totals_, owned));
}

void Slot::relay() {
  const std::span<const Message> totals = reduced_.channel->receive();
  const ShardRange part = topology_.part();
  for (const auto& neighbour : topology_.neighbours()) {
    if (neighbour.rank == topology_.rank()) continue;
    relayed_.add(neighbour.rank, packed_in(totals_, part), packed_size(part));
  }
  relayed_.send();
  decode_totals(totals, reduced_.expected);
  reduced_.channel->release();
}

void Slot::finish() {
  decode_totals(relayed_.channel->receive(), relayed_.expected);
  relayed_.channel->release();
}

void Slot::flush() {
  if (reduction_ == nullptr) return;
  for (Exchange* exchange : {&offered_, &scattered_, &reduced_, &relayed_}) exchange->channel->flush();
  reduction_ = nullptr;
}

void Slot::add_host_sources() {
  const std::int64_t origin = layout_.offset(topology_.part(), offer_form_);
  auto message = neighbours_values_.begin();
  for (const auto& neighbour : topology_.neighbours()) {
    if (neighbour.rank == topology_.rank()) {
      sources_.push_back({.form = Form::kTensor, .data = reduction_->data});
    } else if (message != neighbours_values_.end()) {  // there are none when our part is empty
      sources_.push_back({offer_form_, (message++)->data, origin, seed(Stage::kOffer, neighbour.rank)});
    }
  }
}

// Messages that lie side by side are decoded together, which saves a GPU a launch for each.
void Slot::decode_totals(std::span<const Message> messages, std::span<const ShardRange> shards) {
  for (std::size_t first = 0, last = 0; first < messages.size(); first = ++last) {
    while (last + 1 < messages.size() && shards[last].end <= shards[last + 1].begin &&
           packed_size({shards[last].end, shards[last + 1].begin}) == 0 &&
           messages[last].data + messages[last].size == messages[last + 1].data) {
      ++last;
    }
    decode({shards[first].begin, shards[last].end}, messages[first].data);
  }
}

void Slot::decode(const ShardRange& shards, const std::byte* packed) {
  sources_.assign({{Form::kPacked, packed, layout_.offset(shards, Form::kPacked), seed(Stage::kTotal, 0)}});
  combine(shards, 1, {.form = Form::kTensor, .data = reduction_->data});
}

void Slot::combine(const ShardRange& shards, float divisor, const codec::Destination& destination) {
  const std::span<const codec::Piece> pieces = layout_.pieces(shards);
  if (!pieces.empty()) device_.combine(pieces, reduction_->dtype, sources_, divisor, destination);
}

std::uint64_t Slot::seed(Stage stage, int sender) const {
  return codec::mix(codec::mix(reduction_->seed, static_cast<std::uint64_t>(stage)), sender);
}

std::size_t Slot::packed_size(const ShardRange& shards) const {
  return layout_.size(shards, Form::kPacked);
}

std::byte* Slot::packed_in(std::byte* buffer, const ShardRange& shards) const {
  return buffer + layout_.offset(shards, Form::kPacked);
}

}  // namespace cgx::collective
