#include "ops/group/group.h"

#include <ATen/MemoryOverlap.h>

#include "ops/codec/combine.h"
#include "ops/group/description.h"
#include "ops/group/gpu/gpu_engine.h"
#include "ops/group/host_engine.h"
#include "ops/group/work.h"
#include "ops/transport/mpi/mpi.h"

namespace cgx::group {
namespace {

using c10d::ReduceOp;

std::optional<codec::Dtype> codec_dtype(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return std::nullopt;
  if (tensor.scalar_type() == at::kFloat) return codec::Dtype::kFloat32;
  if (tensor.scalar_type() == at::kHalf) return codec::Dtype::kFloat16;
  if (tensor.scalar_type() == at::kBFloat16) return codec::Dtype::kBFloat16;
  return std::nullopt;
}

at::Device device_of(const Operation& operation) {
  const std::vector<at::Tensor>& tensors = operation.inputs.empty() ? operation.outputs : operation.inputs;
  return tensors.empty() ? at::Device(at::kCPU) : tensors[0].device();
}

}  // namespace

Group::Group(control::Connections connections, const Setting& setting, c10::intrusive_ptr<c10d::Store> store,
             c10::intrusive_ptr<c10d::Backend> gloo, std::shared_ptr<control::Process> process)
    : setting_(setting),
      monitor_(std::make_shared<control::Monitor>(
          std::move(connections.membership), std::move(connections.sockets), std::move(process),
          control::Monitor::Options{setting.config.check_agreement, setting.config.liveness_timeout})),
      one_host_(membership().hosts().size() == 1),
      timeout_(setting.timeout),
      host_engine_(std::make_shared<HostEngine>(
          monitor_, gloo, HostPipelines::Setting{setting.config, setting.world_size, connections.nonce})),
      gpu_context_(std::make_unique<GpuContext>(GpuContext{setting.config, setting.world_size,
                                                           connections.nonce, std::move(store),
                                                           std::move(gloo), monitor_, host_engine_})) {
  monitor_->start([this, host = host_engine_.get()] {
    host->abort();
    if (const std::shared_ptr<GpuEngine> gpu = gpu_engine_if_any()) gpu->abort();
  });
}

Group::~Group() {
  shut_down();
}

void Group::shut_down() {
  std::call_once(shutting_down_, [this] {
    host_engine_->finish();
    const std::shared_ptr<GpuEngine> gpu = gpu_engine_if_any();
    if (gpu) gpu->finish();
    monitor_->leave();
    if (gpu) gpu->close();
    std::unique_lock lock(mutex_);
    const std::tuple last_references(std::move(host_engine_), std::move(gpu_context_),
                                     std::move(gpu_engine_));
    lock.unlock();
  });
}

std::shared_ptr<HostEngine> Group::host_engine(const std::string& call) const {
  const std::scoped_lock lock(mutex_);
  if (!host_engine_) monitor_->throw_if_broken(call);
  return host_engine_;
}

std::shared_ptr<GpuEngine> Group::gpu_engine(const at::Device& device, const std::string& call) {
  TORCH_CHECK_VALUE(is_gpu(device.type()), "cgx takes CPU and CUDA tensors, but ", call, " has one on ",
                    device);
  const std::scoped_lock lock(mutex_);
  if (!host_engine_) monitor_->throw_if_broken(call);
  if (!gpu_engine_) gpu_engine_ = std::make_shared<GpuEngine>(*gpu_context_, device);
  return gpu_engine_;
}

std::shared_ptr<GpuEngine> Group::gpu_engine_if_any() const {
  const std::scoped_lock lock(mutex_);
  return gpu_engine_;
}

std::shared_ptr<Engine> Group::engine_for(const at::Device& device, const std::string& call) {
  if (device.is_cpu()) return host_engine(call);
  return gpu_engine(device, call);
}

std::chrono::milliseconds Group::or_default(std::chrono::milliseconds timeout) const {
  return timeout == c10d::kUnsetTimeout ? timeout_.load() : timeout;
}

WorkPtr Group::run(Operation operation) {
  return with_torch_errors([&] {
    operation.timeout = or_default(operation.timeout);
    const std::shared_ptr<Engine> engine = engine_for(device_of(operation), operation.call.text);
    ++calls_;
    const std::shared_ptr<GpuEngine> gpu =
        operation.type == c10d::OpType::BARRIER ? gpu_engine_if_any() : nullptr;
    return add_to_batch(gpu ? gpu->barrier(std::move(operation)) : engine->run(std::move(operation)));
  });
}

WorkPtr Group::run_with(int peer, Operation operation) {
  return with_torch_errors([&] {
    operation.timeout = timeout_;
    const at::Device device = device_of(operation);
    const std::shared_ptr<Engine> engine = engine_for(device, operation.call.text);
    if (const std::scoped_lock lock(mutex_); batch_ && !device.is_cpu()) {
      batch_->transfers.push_back({peer, std::move(operation)});
      return WorkPtr(batch_->work);
    }
    return add_to_batch(engine->run_with(peer, std::move(operation)));
  });
}

// A batch that is still open was left by an exception, after which torch does not end it.
void Group::start_batch() {
  auto batch = std::make_unique<Batch>(Batch{c10::make_intrusive<BatchWork>(membership().rank)});
  const std::scoped_lock lock(mutex_);
  batch_.swap(batch);
}

WorkPtr Group::add_to_batch(WorkPtr work) {
  const std::scoped_lock lock(mutex_);
  if (batch_) batch_->started.push_back(work);
  return work;
}

WorkPtr Group::end_batch() {
  std::unique_lock lock(mutex_);
  const std::unique_ptr<Batch> batch = std::move(batch_);
  lock.unlock();
  TORCH_CHECK(batch, "no batch of calls has been started on this group");
  if (!batch->transfers.empty()) {
    const Operation& first = batch->transfers[0].operation;
    const std::vector<WorkPtr> works = with_torch_errors(
        [&] { return gpu_engine(device_of(first), first.call.text)->run_together(batch->transfers); });
    batch->started.insert(batch->started.end(), works.begin(), works.end());
  }
  batch->work->start(std::move(batch->started));
  return batch->work;
}

void Group::monitored_barrier(c10d::BarrierOptions options, bool wait_all_ranks) {
  options.timeout = or_default(options.timeout);
  with_torch_errors([&] { host_engine("monitored_barrier()")->monitored_barrier(options, wait_all_ranks); });
}

void Group::confirm_gpu_results(const std::string& purpose) const {
  if (!gpu_engine_if_any()) return;
  with_torch_errors([&] {
    host_engine(purpose)->drain();
    monitor_->throw_if_broken(purpose);
  });
}

WorkPtr Group::all_reduce_exactly(const std::vector<at::Tensor>& tensors,
                                  const c10d::AllreduceOptions& options) {
  const ReduceOp& op = options.reduceOp;
  // Within a host, the pipeline over shared memory is several times faster than Gloo.
  if (one_host_ && tensors.size() == 1 && tensors[0].is_cpu() && can_compress(tensors[0]) &&
      (op.op_ == ReduceOp::SUM || op.op_ == ReduceOp::AVG)) {
    return all_reduce(tensors[0],
                      {.parameters = {{tensors[0].numel(), {}, 0}}, .average = op.op_ == ReduceOp::AVG},
                      options.timeout);
  }
  return run({.call = {"all_reduce(" + describe(op) + ", " + describe(tensors) + ")"},
              .type = c10d::OpType::ALLREDUCE,
              .outputs = tensors,
              .op = op,
              .timeout = options.timeout,
              .issue = [=](c10d::Backend& inner, Staging& staging) {
                auto staged = staging.in_place(tensors);
                return inner.allreduce(staged, staging.options(options));
              }});
}

bool Group::can_compress(const at::Tensor& tensor) {
  return codec_dtype(tensor).has_value();
}

codec::Dtype Group::dtype_of(const at::Tensor& tensor) {
  if (const std::optional<codec::Dtype> dtype = codec_dtype(tensor)) return *dtype;
  C10_THROW_ERROR(ValueError, "only dense float32, float16 and bfloat16 tensors can be compressed, got " +
                                  describe_type(tensor) + ". Pass bits=32 to reduce it exactly");
}

WorkPtr Group::all_reduce(const at::Tensor& tensor, Compression compression,
                          std::chrono::milliseconds timeout) {
  return with_torch_errors([&] {
    collective::Reduction reduction{
        .dtype = dtype_of(tensor),
        .parameters = std::move(compression.parameters),
        .divisor = compression.average ? static_cast<float>(membership().size()) : 1,
        .seed = compression.seed};
    at::assert_no_internal_overlap(tensor);
    TORCH_INTERNAL_ASSERT(reduction.raw_bytes() == tensor.nbytes());
    for (collective::Parameter& parameter : reduction.parameters) {
      collective::check_block_size(parameter.settings.block_size);
      if (!compresses()) parameter.settings = {};
    }
    // On the links for which one turns compression off, nothing beats NCCL's own all-reduce.
    if (!compresses() && !tensor.is_cpu() && !compression.over_mpi) {
      return all_reduce_exactly(
          {tensor}, {.reduceOp = compression.average ? ReduceOp::AVG : ReduceOp::SUM, .timeout = timeout});
    }
    control::Call call = describe(tensor, reduction, compression.over_mpi);
    const std::shared_ptr<Engine> engine = engine_for(tensor.device(), call.text);
    ++calls_;
    return add_to_batch(engine->run(PipelinedOperation{std::move(call), tensor, std::move(reduction),
                                                       compression.over_mpi, or_default(timeout)}));
  });
}

std::uint64_t Group::next_seed() {
  return codec::mix(0, seeds_++);
}

void Group::start_mpi() const {
  transport::start_mpi(membership().members[membership().rank].global_rank, setting_.world_size, timeout_);
}

}  // namespace cgx::group
