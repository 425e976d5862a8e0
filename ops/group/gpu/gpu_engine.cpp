#include "ops/group/gpu/gpu_engine.h"

#include <c10/core/StreamGuard.h>

#include "ops/group/gpu/gpu_work.h"
#include "ops/transport/mpi/mpi.h"

namespace cgx::group {

GpuEngine::GpuEngine(const GroupContext& context, c10::intrusive_ptr<c10d::Store> store,
                     std::shared_ptr<HostEngine> host, c10::Device device)
    : context_(context),
      host_(std::move(host)),
      device_(device),
      staging_stream_(side_stream(device)),
      nccl_(context_, store, *host_, device) {
  driver_for(device.type());  // a build without it is refused at once, not at the first gradient
}

void GpuEngine::check_call(const Operation& operation) const {
  for (const at::Tensor& tensor : operation.tensors()) {
    TORCH_CHECK_VALUE(tensor.device() == device_, "this rank uses ", device_, " in this group, but ",
                      operation.call.text, " has a tensor on ", tensor.device(), ". Move it to ", device_);
  }
  const c10::DeviceGuard guard(device_);
  TORCH_CHECK(!driver_for(device_.type()).is_capturing(), "cgx cannot run ", operation.call.text,
              " in a CUDA graph. Keep it outside the capture, or give it a group with the nccl backend");
}

WorkPtr GpuEngine::run(Operation operation) {
  check_call(operation);
  if (operation.type == c10d::OpType::BARRIER) return barrier(std::move(operation));
  const bool is_staged = !operation.route.uses(Link::kNccl);
  WorkPtr staged = is_staged ? run_staged(operation) : nullptr;
  std::unique_lock lock(mutex_);
  const WorkPtr earlier = std::exchange(last_staged_, context_.config.share_gpu ? nullptr : staged);
  lock.unlock();
  if (is_staged) return staged;

  // A group's collectives run in the order of their calls. Besides, NCCL can deadlock beside a CUDA-aware
  // MPI.
  try {
    wait_for(earlier);
  } catch (const std::exception&) {
    context_.monitor->throw_if_broken("the call before this one");  // any other error is that call's alone
  }
  return nccl_.run(operation);
}

WorkPtr GpuEngine::run_staged(Operation operation) const {
  const auto on_stream = [stream = staging_stream_,
                          ready = std::make_shared<StreamEvent>(current_stream(device_))](const auto& step) {
    const c10::StreamGuard guard(stream);
    ready->hold_back(stream);
    step();
    stream.synchronize();
  };
  WorkPtr work;
  if (operation.route.pipelined) {
    const auto make_device = [device = device_, over_mpi = operation.route.uses(Link::kMpi)] {
      const bool reads_gpu = over_mpi && transport::load_mpi().is_cuda_aware();
      return std::make_shared<GpuDevice>(
          device, reads_gpu ? GpuDevice::Needs::kFinishedKernels : GpuDevice::Needs::kHostMemory);
    };
    const auto reduce = [=, &pipelines = host_->pipelines(), is_alone = context_.membership().size() == 1] {
      if (!is_alone) reduce_on_gpu(pipelines.get(operation.route, make_device), operation);
    };
    work = host_->run_instead(
        operation, [=] { on_stream(reduce); }, false);
  } else {
    // This may be left behind on a thread that is stuck in Gloo, so it refers to nothing of the engine's.
    operation.issue = [on_stream, issue = operation.issue](c10d::Backend& gloo, Staging& staging) {
      on_stream([&] {
        wait_for(issue(gloo, staging));
        staging.finish();
      });
      return WorkPtr();
    };
    work = host_->run(std::move(operation));
  }
  return c10::make_intrusive<StagedWork>(context_.membership().rank, work, staging_stream_);
}

// On the host, once the current stream has caught up.
WorkPtr GpuEngine::barrier(Operation operation) const {
  operation.issue = [monitor = context_.monitor,
                     ready = std::make_shared<StreamEvent>(current_stream(device_)),
                     issue = operation.issue](c10d::Backend& gloo, Staging& staging) {
    ready->await([&] { monitor->throw_if_broken("barrier()"); });
    return issue(gloo, staging);
  };
  return host_->run(std::move(operation));
}

std::vector<WorkPtr> GpuEngine::transfer(const std::vector<Operation>& operations, bool is_batch) {
  for (const Operation& operation : operations) {
    check_call(operation);
    TORCH_CHECK_VALUE(operation.peer != control::Wait::kAnyPeer, operation.call.text,
                      " needs a source, as NCCL cannot receive from any rank. Pass src");
    // A copy would have to outlive the call, on a stream of NCCL's.
    const Tensors tensors = operation.tensors();
    TORCH_CHECK_VALUE(tensors.size() == 1 && tensors[0].layout() == at::kStrided &&
                          tensors[0].is_contiguous() && !tensors[0].is_conj() && !tensors[0].is_neg(),
                      operation.call.text,
                      " needs one dense, contiguous tensor on a GPU. Call .contiguous() on it");
  }
  if (operations[0].route.uses(Link::kNccl)) return {nccl_.transfer(operations, is_batch)};
  // The host's engine copies on the current stream, and waits for that.
  return c10::fmap(operations, [this](const Operation& operation) { return host_->transfer(operation); });
}

}  // namespace cgx::group
