// torch.classes.cgx.Strategy: turns each of DDP's buckets into one all-reduce.

#include <torch/library.h>

#include <unordered_map>

#include "ops/backend/bindings.h"
#include "ops/backend/work.h"
#include "ops/codec/combine.h"
#include "strategy/rules.h"

namespace cgx::strategy {
namespace {

using backend::with_torch_errors;

// Not std::hash, which may differ between the hosts' standard libraries.
std::uint64_t key_for(const std::string& name) {
  std::uint64_t key = 0;
  for (const unsigned char letter : name) key = codec::mix(key, letter);
  return key;
}

bool asks_for_mpi(const std::string& transport) {
  TORCH_CHECK_VALUE(transport == "auto" || transport == "mpi", "transport must be 'auto' or 'mpi', got '",
                    transport, "'");
  return transport == "mpi";
}

// DDP calls it from one thread at a time.
class Strategy final : public torch::CustomClassHolder {
 public:
  Strategy(std::optional<std::int64_t> bits, std::string codec, std::optional<std::int64_t> block_size,
           std::int64_t layer_min_size, std::vector<std::string> patterns,
           std::vector<std::int64_t> pattern_bits, const std::string& transport)
      : rules_(with_torch_errors([&] {
          return Rules({bits, std::move(codec), block_size, layer_min_size, std::move(patterns),
                        std::move(pattern_bits)});
        })),
        over_mpi_(asks_for_mpi(transport)) {}

  void bind(c10::intrusive_ptr<c10d::ProcessGroup> process_group, const std::vector<std::string>& names,
            const std::vector<at::Tensor>& parameters) {
    with_torch_errors([&] { rules_.check_patterns(names); });
    group_ = backend::group_of(*process_group);
    if (over_mpi_) group_->start_mpi();
    names_ = names;
    layers_.clear();
    positions_.clear();
    for (std::size_t i = 0; i < names.size(); ++i) {
      const at::Tensor& parameter = parameters.at(i);
      const codec::Settings settings = rules_.settings_for(names[i], parameter.dim(), parameter.numel());
      const bool compressible = group_->compresses() && backend::Group::can_compress(parameter);
      layers_.push_back({parameter.numel(), compressible ? settings : codec::Settings{}, key_for(names[i])});
      positions_[parameter.unsafeGetTensorImpl()] = i;
    }
  }

  backend::WorkPtr reduce(const at::Tensor& buffer, const std::vector<at::Tensor>& parameters,
                          std::int64_t /*bucket_index*/, bool is_last) {
    const std::uint64_t seed = codec::mix(0, steps_);
    if (is_last) ++steps_;
    if (!backend::Group::can_compress(buffer)) return reduce_exactly(buffer, parameters);

    backend::Compression compression{{}, true, seed, over_mpi_ || group_->config().wants_mpi()};
    for (const at::Tensor& parameter : parameters) compression.parameters.push_back(layer_of(parameter));
    const collective::Reduction sizes{.dtype = backend::Group::dtype_of(buffer),
                                      .parameters = compression.parameters};
    raw_bytes_ += static_cast<std::int64_t>(sizes.raw_bytes());
    sent_bytes_ += static_cast<std::int64_t>(sizes.packed_bytes());
    return group_->all_reduce(buffer, std::move(compression));
  }

  std::tuple<std::int64_t, std::int64_t, std::int64_t, std::vector<std::string>, std::vector<std::int64_t>>
  stats() const {
    return {steps_, raw_bytes_, sent_bytes_, names_,
            c10::fmap(layers_, [](const auto& layer) { return std::int64_t{layer.settings.bits}; })};
  }

 private:
  collective::Parameter& layer_of(const at::Tensor& parameter) {
    const auto position = positions_.find(parameter.unsafeGetTensorImpl());
    TORCH_CHECK(position != positions_.end(), "cgx got the gradient of a parameter of shape ",
                parameter.sizes(), " that the model did not have when its hook was registered");
    return layers_[position->second];
  }

  backend::WorkPtr reduce_exactly(const at::Tensor& buffer, const std::vector<at::Tensor>& parameters) {
    for (const at::Tensor& parameter : parameters) layer_of(parameter).settings = {};
    const auto bytes = static_cast<std::int64_t>((buffer.is_sparse() ? buffer._values() : buffer).nbytes());
    raw_bytes_ += bytes;
    sent_bytes_ += bytes;
    return group_->all_reduce_exactly({buffer}, {.reduceOp = c10d::ReduceOp::AVG});
  }

  const Rules rules_;
  const bool over_mpi_;
  std::shared_ptr<backend::Group> group_;
  std::vector<std::string> names_;
  std::vector<collective::Parameter> layers_;
  std::unordered_map<const c10::TensorImpl*, std::size_t> positions_;
  std::int64_t steps_ = 0;
  std::int64_t raw_bytes_ = 0;
  std::int64_t sent_bytes_ = 0;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.class_<Strategy>("Strategy")
      .def(torch::init<std::optional<std::int64_t>, std::string, std::optional<std::int64_t>, std::int64_t,
                       std::vector<std::string>, std::vector<std::int64_t>, std::string>())
      .def("bind", &Strategy::bind)
      .def("reduce", &Strategy::reduce)
      .def("stats", &Strategy::stats);
}

}  // namespace cgx::strategy
