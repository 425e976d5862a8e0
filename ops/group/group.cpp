#include "ops/group/group.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "ops/codec/combine.h"
#include "ops/group/description.h"
#include "ops/group/gpu/gpu_engine.h"
#include "ops/group/gpu/kernel.h"
#include "ops/group/gpu/nvlink.h"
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
  const Tensors& tensors = operation.inputs.empty() ? operation.outputs : operation.inputs;
  return tensors.empty() ? at::Device(at::kCPU) : tensors[0].device();
}

Traffic::Class class_of(const Operation& operation) {
  const ReduceOp::RedOpType op = operation.op.value_or(ReduceOp()).op_;
  const bool is_bitwise = op == ReduceOp::BAND || op == ReduceOp::BOR || op == ReduceOp::BXOR;
  return is_bitwise || std::ranges::any_of(operation.tensors(), &at::Tensor::is_sparse)
             ? Traffic::Class::kBeyondNccl
             : Traffic::Class::kOther;
}

}  // namespace

Group::Group(GroupContext context, std::chrono::milliseconds timeout, c10::intrusive_ptr<c10d::Store> store,
             c10::intrusive_ptr<c10d::Backend> gloo)
    : context_(std::move(context)),
      one_host_(membership().hosts().size() == 1),
      timeout_(timeout),
      store_(std::move(store)),
      host_engine_(std::make_shared<HostEngine>(context_, std::move(gloo))) {
  context_.monitor->start([this, host = host_engine_.get()] {
    host->abort();
    if (const std::shared_ptr<GpuEngine> gpu = gpu_engine_if_any()) gpu->abort();
  });
}

void Group::shut_down() {
  std::call_once(shutting_down_, [this] {
    host_engine_->finish();
    const std::shared_ptr<GpuEngine> gpu = gpu_engine_if_any();
    if (gpu) gpu->finish();
    context_.monitor->leave();
    if (gpu) gpu->close();
    std::unique_lock lock(mutex_);
    const std::tuple last_references(std::move(store_), std::move(host_engine_), std::move(gpu_engine_),
                                     std::move(batch_));
    lock.unlock();
  });
}

std::shared_ptr<HostEngine> Group::host_engine(const std::string& call) const {
  const std::scoped_lock lock(mutex_);
  if (!host_engine_) context_.monitor->throw_if_broken(call);
  return host_engine_;
}

std::shared_ptr<GpuEngine> Group::gpu_engine(const at::Device& device, const std::string& call) {
  TORCH_CHECK_VALUE(is_gpu(device.type()), "cgx takes CPU and CUDA tensors, but ", call, " has one on ",
                    device);
  const std::scoped_lock lock(mutex_);
  if (!host_engine_) context_.monitor->throw_if_broken(call);
  if (!gpu_engine_) gpu_engine_ = std::make_shared<GpuEngine>(context_, store_, host_engine_, device);
  return gpu_engine_;
}

std::shared_ptr<GpuEngine> Group::gpu_engine_if_any() const {
  const std::scoped_lock lock(mutex_);
  return gpu_engine_;
}

Route Group::route_for(Traffic::Class what, const at::Device& device, bool asks_for_mpi) {
  const Traffic traffic{what, !device.is_cpu(), asks_for_mpi};
  const Route route = choose_route(traffic, context_.config, {.one_host = one_host_});
  if (route == choose_route(traffic, context_.config, {one_host_, NvLink::kAll})) return route;
  const std::scoped_lock lock(nvlink_mutex_);
  if (!nvlink_) nvlink_ = find_nvlink(*this, device);
  return choose_route(traffic, context_.config, {one_host_, *nvlink_});
}

bool Group::has_found_nvlink() {
  const std::scoped_lock lock(nvlink_mutex_);
  return nvlink_.value_or(NvLink::kNone) != NvLink::kNone;
}

WorkPtr Group::dispatch(Operation operation) {
  return with_torch_errors([&] {
    if (operation.timeout == c10d::kUnsetTimeout) operation.timeout = timeout_;
    std::shared_ptr<GpuEngine> gpu;
    if (operation.route.on_gpu) gpu = gpu_engine(device_of(operation), operation.call.text);
    if (operation.type == c10d::OpType::BARRIER) gpu = gpu_engine_if_any();
    const std::shared_ptr<HostEngine> host = host_engine(operation.call.text);
    WorkPtr work = gpu ? gpu->run(std::move(operation)) : host->run(std::move(operation));
    ++calls_;
    return add_to_batch(std::move(work));
  });
}

WorkPtr Group::run(Operation operation) {
  operation.route = route_for(class_of(operation), device_of(operation));
  if (operation.type == c10d::OpType::BROADCAST && operation.outputs.size() == 1) {
    const bool is_root = operation.peer == membership().rank;
    operation.carried = if_small(CarriedValues::of_broadcast(operation.outputs[0], is_root));
  }
  return dispatch(std::move(operation));
}

WorkPtr Group::transfer(Operation operation) {
  return with_torch_errors([&]() -> WorkPtr {
    const at::Device device = device_of(operation);
    operation.route = route_for(Traffic::Class::kOther, device);
    operation.timeout = timeout_;
    if (device.is_cpu()) return add_to_batch(host_engine(operation.call.text)->transfer(operation));
    const std::shared_ptr<GpuEngine> gpu = gpu_engine(device, operation.call.text);
    const c10::intrusive_ptr<BatchWork> batch = open_batch();
    if (!batch) return gpu->transfer({operation}, false)[0];
    batch->defer(std::move(operation));
    return batch;
  });
}

void Group::monitored_barrier(c10d::BarrierOptions options, bool wait_all_ranks) {
  if (options.timeout == c10d::kUnsetTimeout) options.timeout = timeout_;
  with_torch_errors([&] { host_engine("monitored_barrier()")->monitored_barrier(options, wait_all_ranks); });
}

std::optional<CarriedValues> Group::if_small(std::optional<CarriedValues> values) const {
  const std::size_t most =
      most_carried_bytes(membership().size(), context_.monitor->tree().most_remote_branches());
  return checks_agreement() && values && values->bytes() <= most ? values : std::nullopt;
}

WorkPtr Group::all_reduce_exactly(const Tensors& tensors, const c10d::AllreduceOptions& options) {
  const ReduceOp& op = options.reduceOp;
  if (auto values =
          tensors.size() == 1 ? if_small(CarriedValues::of_all_reduce(tensors[0], op)) : std::nullopt) {
    at::assert_no_internal_overlap(tensors[0]);
    return dispatch({.call = describe_call("all_reduce", {describe(op), describe(tensors)}),
                     .type = c10d::OpType::ALLREDUCE,
                     .outputs = tensors,
                     .timeout = options.timeout,
                     .carried = std::move(values)});
  }
  if (tensors.size() == 1 && can_compress(tensors[0]) &&
      (op.op_ == ReduceOp::SUM || op.op_ == ReduceOp::AVG)) {
    const Route route = route_for(Traffic::Class::kPlainSum, tensors[0].device());
    const Compression exact{.parameters = {{tensors[0].numel(), {}, 0}}, .average = op.op_ == ReduceOp::AVG};
    if (route.pipelined) return all_reduce_by(route, tensors[0], exact, options.timeout);
  }
  return run({.call = describe_call("all_reduce", {describe(op), describe(tensors)}),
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
                                  describe_type(tensor).text + ". Pass bits=32 to reduce it exactly");
}

WorkPtr Group::all_reduce(const at::Tensor& tensor, Compression compression,
                          std::chrono::milliseconds timeout) {
  dtype_of(tensor);  // refuses it on any route
  auto what = Traffic::Class::kExact;
  for (const collective::Parameter& parameter : compression.parameters) {
    with_torch_errors([&] { collective::check_block_size(parameter.settings.block_size); });
    if (!parameter.settings.exact()) what = Traffic::Class::kCompressed;
  }
  const Route route = route_for(what, tensor.device(), compression.asks_for_mpi);
  const ReduceOp op = compression.average ? ReduceOp::AVG : ReduceOp::SUM;
  if (!route.pipelined) return all_reduce_exactly({tensor}, {.reduceOp = op, .timeout = timeout});
  Operation operation = pipelined(route, tensor, std::move(compression), timeout);
  if (!route.compressed && !route.uses(Link::kMpi))
    operation.carried = if_small(CarriedValues::of_all_reduce(tensor, op));
  return dispatch(std::move(operation));
}

WorkPtr Group::all_reduce_by(const Route& route, const at::Tensor& tensor, Compression compression,
                             std::chrono::milliseconds timeout) {
  return dispatch(pipelined(route, tensor, std::move(compression), timeout));
}

Operation Group::pipelined(const Route& route, const at::Tensor& tensor, Compression compression,
                           std::chrono::milliseconds timeout) const {
  collective::Reduction reduction{
      .dtype = dtype_of(tensor),
      .parameters = std::move(compression.parameters),
      .divisor = compression.average ? static_cast<float>(membership().size()) : 1,
      .seed = compression.seed};
  at::assert_no_internal_overlap(tensor);
  TORCH_INTERNAL_ASSERT(reduction.raw_bytes() == tensor.nbytes());
  for (collective::Parameter& parameter : reduction.parameters) {
    if (!route.compressed) parameter.settings = {};
  }
  control::Call call = describe_call(tensor, reduction, route.uses(Link::kMpi));
  return {.call = std::move(call),
          .type = c10d::OpType::ALLREDUCE,
          .outputs = {tensor},
          .timeout = timeout,
          .route = route,
          .reduction = std::move(reduction)};
}

WorkPtr Group::all_reduce_with_next_seed(const at::Tensor& tensor, Compression compression) {
  compression.seed = codec::mix(0, seeds_);
  WorkPtr work = all_reduce(tensor, std::move(compression));
  ++seeds_;
  return work;
}

// A batch that is still open was left by an exception, after which torch does not end it.
void Group::start_batch() {
  auto batch = c10::make_intrusive<BatchWork>(membership().rank);
  const std::scoped_lock lock(mutex_);
  batch_.swap(batch);
}

c10::intrusive_ptr<BatchWork> Group::open_batch() const {
  const std::scoped_lock lock(mutex_);
  return batch_;
}

WorkPtr Group::add_to_batch(WorkPtr work) const {
  if (const c10::intrusive_ptr<BatchWork> batch = open_batch()) batch->add(work);
  return work;
}

WorkPtr Group::end_batch() {
  std::unique_lock lock(mutex_);
  c10::intrusive_ptr<BatchWork> batch = std::move(batch_);
  lock.unlock();
  TORCH_CHECK(batch, "no batch of calls has been started on this group");
  batch->end([this](const std::vector<Operation>& transfers) {
    return with_torch_errors([&] {
      return gpu_engine(device_of(transfers[0]), transfers[0].call.text)->transfer(transfers, true);
    });
  });
  return batch;
}

void Group::confirm_gpu_results(const std::string& purpose) const {
  if (!gpu_engine_if_any()) return;
  with_torch_errors([&] {
    host_engine(purpose)->drain();
    context_.monitor->throw_if_broken(purpose);
  });
}

void Group::start_mpi() const {
  transport::load_mpi().start(membership().members[membership().rank].global_rank, context_.world_size,
                              timeout_);
}

}  // namespace cgx::group
