// The first half of the all-reduce: every value is summed, in float32 and in order of host, by the rank that
// owns it. On the way it is quantized once, at any world size, or twice if offers are packed.

#include <bit>

#include "ops/collective/slot.h"

namespace cgx::collective {
namespace {

// A host's sum travels divided by this. That loses nothing and keeps it within the range of its dtype.
float weight_of(int host_size) {
  return static_cast<float>(std::bit_ceil(static_cast<unsigned>(host_size)));
}

}  // namespace

// Gives each neighbour our values for its part.
void Slot::offer() {
  sources_.assign({own_values()});
  combine(topology_.all(), topology_.part(), 1,
          {schedule_.offer_form, offers_, 0, seed(Stage::kOffer, topology_.rank())});
  offer_port_.send();
}

// Sums the host's values for the shards that we handle for other hosts, and sends them, packed, to their
// owners.
void Slot::scatter() {
  neighbours_values_ = offer_port_.receive();
  sources_.clear();
  add_host_sources();
  combine(topology_.part(), topology_.owned(), weight_of(topology_.size_of_host(topology_.host())),
          {codec::Form::kPacked, host_sums_, plan_.offset(topology_.part()),
           seed(Stage::kHostSum, topology_.host())});
  host_sum_port_.send();
}

// Sums the shards that we own. The same pass packs the totals for the all-gather.
void Slot::reduce() {
  const ShardRange owned = topology_.owned();
  const Messages host_sums = host_sum_port_.receive();
  if (plan_.size(owned) > 0) {
    sources_.clear();
    auto message = host_sums.begin();
    for (int host = 0; host < topology_.host_count(); ++host) {
      if (host == topology_.host()) {
        add_host_sources();
        continue;
      }
      sources_.push_back({codec::Form::kPacked, message->data, plan_.offset(owned),
                          seed(Stage::kHostSum, host), weight_of(topology_.size_of_host(host))});
      for (std::size_t bytes = 0; bytes < plan_.size(owned); ++message) bytes += message->size;
    }
    combine(owned, {}, reduction_->divisor, {codec::Form::kPacked, totals_, 0, seed(Stage::kTotal, 0)});
  }
  offer_port_->release();
  host_sum_port_->release();
}

void Slot::add_host_sources() {
  const std::int64_t origin = plan_.offset(topology_.part(), schedule_.offer_form);
  auto message = neighbours_values_.begin();
  for (const auto& neighbour : topology_.neighbours()) {
    if (neighbour.rank == topology_.rank()) {
      sources_.push_back(own_values());
    } else if (message != neighbours_values_.end()) {  // there are none when our part is empty
      sources_.push_back(
          {schedule_.offer_form, (message++)->data, origin, seed(Stage::kOffer, neighbour.rank)});
    }
  }
}

}  // namespace cgx::collective
