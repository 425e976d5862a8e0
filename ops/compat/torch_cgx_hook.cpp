// What is behind cgx_utils.cgx_hook, and torch_cgx's functions that set one layer of a DDP bucket.

#include <torch/library.h>

#include <map>
#include <mutex>

#include "ops/c10d/bindings.h"
#include "ops/compat/torch_cgx_mode.h"
#include "ops/group/work.h"

namespace cgx::compat {
namespace {

using group::CompressionVariables;
using group::Group;
using group::with_torch_errors;

constexpr std::int64_t kHookBlockSize = 1024;

// DDP rebuilds its buckets once, before the third step at the latest.
constexpr std::int64_t kStepsUntilBucketsSettle = 2;

// What a user has set. The rest comes from the hook's state, and then from the variables.
struct LayerChoice {
  std::optional<std::int64_t> numel{};
  std::optional<std::int64_t> bits{};
  std::optional<std::int64_t> block_size{};

  void check() const {
    TORCH_CHECK_VALUE(numel.value_or(0) >= 0, "numel must be 0 or more, got ", *numel);
    const std::int64_t size = block_size.value_or(kHookBlockSize);
    TORCH_CHECK_VALUE(size >= 1 && size <= collective::kMaxBlockSize, "bucket_size must be from 1 to ",
                      collective::kMaxBlockSize, ", got ", size);
    with_torch_errors(
        [&] { return codec::parse_settings(bits.value_or(codec::kExactBits), "minmax", size); });
  }

  bool fits(std::int64_t actual_numel) const { return numel.value_or(actual_numel) == actual_numel; }
};

// A bucket's index, and a layer's index in that bucket.
using LayerPlace = std::pair<std::int64_t, std::int64_t>;

// One for the process, since torch_cgx's functions do not name a model.
class LayerTable {
 public:
  static LayerTable& instance() {
    static auto* const table = new LayerTable;
    return *table;
  }

  void set(LayerPlace place, const LayerChoice& choice) {
    TORCH_CHECK_VALUE(place.first >= 0 && place.second >= 0,
                      "bucket_index and layer_index must be 0 or more, got ", place.first, " and ",
                      place.second);
    choice.check();
    const std::scoped_lock lock(mutex_);
    LayerRecord& entry = entries_[place];
    if (choice.numel) entry.choice.numel = choice.numel;
    if (choice.bits) entry.choice.bits = choice.bits;
    if (choice.block_size) entry.choice.block_size = choice.block_size;
    entry.accounted_for = false;
  }

  LayerChoice use(LayerPlace place, std::int64_t numel, bool buckets_are_settled) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(place);
    if (found == entries_.end() || !found->second.choice.fits(numel)) return {};
    found->second.accounted_for |= buckets_are_settled;
    return found->second.choice;
  }

  // After a step. Each entry draws one warning at most.
  void warn_of_unused() {
    const std::scoped_lock lock(mutex_);
    for (auto& [place, entry] : entries_) {
      if (std::exchange(entry.accounted_for, true)) continue;
      const std::string size = entry.choice.numel ? c10::str(" with ", *entry.choice.numel, " values") : "";
      TORCH_WARN("torch_cgx: bucket ", place.first, " has no layer ", place.second, size,
                 ", so the settings for that layer have no effect. Take the indices from bucket.index() and "
                 "bucket.parameters(), after DDP has rebuilt its buckets.");
    }
  }

 private:
  struct LayerRecord {
    LayerChoice choice;
    bool accounted_for = false;
  };

  std::mutex mutex_;
  std::map<LayerPlace, LayerRecord> entries_;
};

// DDP calls it from one thread at a time.
class TorchCgxHook final : public torch::CustomClassHolder {
 public:
  TorchCgxHook(std::int64_t layer_min_size, std::optional<std::int64_t> bits,
               std::optional<std::int64_t> block_size)
      : layer_min_size_(layer_min_size), defaults_{.bits = bits, .block_size = block_size} {
    TORCH_CHECK_VALUE(layer_min_size >= 0, "layer_min_size must be 0 or more, got ", layer_min_size);
    defaults_.check();
  }

  group::WorkPtr reduce(c10::intrusive_ptr<c10d::ProcessGroup> process_group, const at::Tensor& buffer,
                        const std::vector<at::Tensor>& layers, std::int64_t bucket_index, bool is_last) {
    const std::shared_ptr<Group> group = adapter::group_of(*process_group);
    const CompressionVariables variables = with_torch_errors(CompressionVariables::read);
    group::Compression compression{.parameters = {}, .average = true};
    for (std::int64_t i = 0; i < std::ssize(layers); ++i) {
      const codec::Settings settings = settings_for(layers[i], {bucket_index, i}, variables);
      add_parameter({layers[i].numel(), settings, static_cast<std::uint64_t>(i)}, variables,
                    compression.parameters);
    }
    if (is_last && steps_++ >= kStepsUntilBucketsSettle) LayerTable::instance().warn_of_unused();

    if (Group::can_compress(buffer)) return group->all_reduce(buffer, std::move(compression));
    return group->all_reduce_exactly({buffer}, {.reduceOp = c10d::ReduceOp::AVG});
  }

 private:
  codec::Settings settings_for(const at::Tensor& layer, LayerPlace place,
                               const CompressionVariables& variables) const {
    const LayerChoice own =
        LayerTable::instance().use(place, layer.numel(), steps_ >= kStepsUntilBucketsSettle);
    if (!own.bits && (layer.dim() < 2 || layer.numel() < layer_min_size_)) return {};
    return codec::parse_settings(
        own.bits.value_or(defaults_.bits.value_or(variables.bits.value_or(codec::kExactBits))), "minmax",
        own.block_size.value_or(
            defaults_.block_size.value_or(variables.block_size.value_or(kHookBlockSize))));
  }

  const std::int64_t layer_min_size_;
  const LayerChoice defaults_;
  std::int64_t steps_ = 0;
};

void set_torch_cgx_layer(std::int64_t bucket_index, std::int64_t layer_index,
                         std::optional<std::int64_t> numel, std::optional<std::int64_t> bits,
                         std::optional<std::int64_t> block_size) {
  LayerTable::instance().set({bucket_index, layer_index}, {numel, bits, block_size});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.class_<TorchCgxHook>("_TorchCgxHook")
      .def(torch::init<std::int64_t, std::optional<std::int64_t>, std::optional<std::int64_t>>())
      .def("reduce", &TorchCgxHook::reduce);
  library.def("_set_torch_cgx_layer", set_torch_cgx_layer);
}

}  // namespace cgx::compat
