#pragma once

#include <torch/custom_class.h>

#include <limits>
#include <memory>
#include <optional>
#include <unordered_map>

#include "ops/group/group.h"
#include "strategy/error_probe.h"
#include "strategy/rules.h"
#include "strategy/statistics.h"

namespace cgx::strategy {

// What the models of one run share. Fabric may have several.
struct Run {
  Rules rules;
  bool asks_for_mpi = false;
  std::shared_ptr<Statistics> statistics = std::make_shared<Statistics>();
  std::vector<std::string> names{};  // all that a pattern could match
  int models = 0;
  std::int64_t step = 0;  // the trainer's
  std::int64_t step_changes = 0;
  bool ignores_steps = false;  // as ranks take different numbers of them under join()
};

// How a parameter's gradient arrives.
enum class Kind : std::uint8_t {
  kDense,
  kSparse,
  kAbsent,  // frozen, or DDP is told to ignore it
};

struct NamedParameter {
  std::vector<std::string> names;
  at::Tensor parameter;
  Kind kind;
};

// One rank's copy of one DDP model: turns each bucket into one all-reduce. A round is one backward pass that
// reduces. Its seed follows from the trainer's step and the rounds made during that step, so a resumed run
// repeats an unbroken one. DDP calls this from one thread at a time.
class Replica final : public torch::CustomClassHolder {
 public:
  // If `earlier` is given, this takes its place, as the same model with other parameters to reduce.
  Replica(std::shared_ptr<Run> run, std::shared_ptr<group::Group> group,
          const std::vector<NamedParameter>& parameters, const Replica* earlier);

  group::WorkPtr reduce(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                        std::int64_t bucket_index, bool is_last);

  // The compressed parameters, if the next round measures their error, and otherwise none. The optimizer's
  // second moments for those may then be assigned, in that order.
  std::vector<at::Tensor> parameters_to_probe() const;
  void assign_second_moments(const std::vector<std::optional<at::Tensor>>& moments);

  std::string summary() const;

 private:
  void begin_round();
  group::WorkPtr reduce_exactly(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters);
  group::WorkPtr reduce_packed(const at::Tensor& bucket, const std::vector<at::Tensor>& parameters,
                               std::vector<Finish>& finishes);
  SideReduce side_reduce();
  Layer& layer_of(const at::Tensor& parameter);

  const std::shared_ptr<Run> run_;
  const std::shared_ptr<group::Group> group_;
  const int model_;  // its number in the run
  std::vector<Layer> layers_;
  std::unordered_map<const c10::TensorImpl*, Layer*> by_parameter_;
  ErrorProbe probe_;
  std::string rehearsal_;  // its lines for the summary
  // torch would give each future's callback the next stream of its pool, and cache memory for every one.
  std::optional<c10::Stream> finishing_stream_;

  std::int64_t round_ = -1;
  std::int64_t last_bucket_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t step_changes_ = -1;
  std::uint64_t seed_ = 0;
  // Kept until the next round, so that no stream is given their memory while another may still use it.
  std::vector<std::shared_ptr<std::vector<Finish>>> finishes_;
};

}  // namespace cgx::strategy
