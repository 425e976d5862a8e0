#include "ops/group/gpu/gpu_engine.h"

#include <algorithm>

namespace cgx::group {
namespace {

bool nccl_lacks(const Operation& operation) {
  using c10d::ReduceOp;
  const ReduceOp::RedOpType op = operation.op.value_or(ReduceOp()).op_;
  return op == ReduceOp::BAND || op == ReduceOp::BOR || op == ReduceOp::BXOR ||
         std::ranges::any_of(tensors_of(operation), &at::Tensor::is_sparse);
}

}  // namespace

GpuEngine::GpuEngine(GpuContext context, c10::Device device)
    : context_(std::move(context)), device_(device), nccl_(context_, device), staged_(context_, device) {
  driver_for(device.type());  // a build without it is refused at once, not at the first gradient
}

void GpuEngine::check_call(const std::string& call, const std::vector<at::Tensor>& tensors) const {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.device() == device_, "this rank uses ", device_, " in this group, but ", call,
                      " has a tensor on ", tensor.device(), ". Move it to ", device_);
  }
  const c10::DeviceGuard guard(device_);
  TORCH_CHECK(!driver_for(device_.type()).is_capturing(), "cgx cannot run ", call,
              " in a CUDA graph. Keep it outside the capture, or give it a group with the nccl backend");
}

WorkPtr GpuEngine::run(Operation operation) {
  check_call(operation.call.text, tensors_of(operation));
  if (context_.config.share_gpu) return staged_.run(std::move(operation));
  if (nccl_lacks(operation)) return remember_staged(staged_.run(std::move(operation)));
  await_staged();
  return nccl_.run(operation);
}

WorkPtr GpuEngine::run(PipelinedOperation operation) {
  check_call(operation.call.text, {operation.tensor});
  operation.over_mpi = goes_over_mpi(operation);
  if (context_.config.share_gpu) return staged_.run(operation);
  if (operation.over_mpi) return remember_staged(staged_.run(operation));
  await_staged();
  return nccl_.run(operation);
}

// Not if the variables ask for MPI only on links that this group lacks.
bool GpuEngine::goes_over_mpi(const PipelinedOperation& operation) const {
  const bool one_host = context_.monitor->membership().hosts().size() == 1;
  const Communicator asked = one_host ? context_.config.within_host : context_.config.between_hosts;
  return operation.over_mpi && (asked == Communicator::kMpi || asked == Communicator::kDefault);
}

WorkPtr GpuEngine::remember_staged(WorkPtr work) {
  const std::scoped_lock lock(mutex_);
  return last_staged_ = std::move(work);
}

// A group's collectives run in the order of their calls. Besides, NCCL can deadlock beside a CUDA-aware MPI.
void GpuEngine::await_staged() {
  std::unique_lock lock(mutex_);
  const WorkPtr staged = std::move(last_staged_);
  lock.unlock();
  try {
    if (staged) staged->wait();
  } catch (const std::exception&) {
    context_.monitor->throw_if_broken("the call before this one");  // any other error is that call's alone
  }
}

void GpuEngine::check_transfer(const Transfer& transfer) const {
  const std::string& call = transfer.operation.call.text;
  const std::vector<at::Tensor> tensors = tensors_of(transfer.operation);
  check_call(call, tensors);
  TORCH_CHECK_VALUE(transfer.peer != control::Wait::kAnyPeer, call,
                    " needs a source, as NCCL cannot receive from any rank. Pass src");
  // A copy would have to outlive the call, on a stream of NCCL's.
  const auto is_plain = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  };
  TORCH_CHECK_VALUE(tensors.size() == 1 && is_plain(tensors[0]), call,
                    " needs one dense, contiguous tensor on a GPU. Call .contiguous() on it");
}

WorkPtr GpuEngine::run_with(int peer, Operation operation) {
  const Transfer transfer{peer, std::move(operation)};
  check_transfer(transfer);
  // The host's engine copies on the current stream, and waits for that.
  if (context_.config.share_gpu) return context_.host->run_with(peer, transfer.operation);
  return nccl_.run_with({&transfer, 1}, false);
}

std::vector<WorkPtr> GpuEngine::run_together(const std::vector<Transfer>& transfers) {
  for (const Transfer& transfer : transfers) check_transfer(transfer);
  if (!context_.config.share_gpu) return {nccl_.run_with(transfers, true)};
  return c10::fmap(transfers, [this](const Transfer& each) { return run_with(each.peer, each.operation); });
}

WorkPtr GpuEngine::barrier(Operation operation) {
  const StreamEventPtr ready = std::make_shared<StreamEvent>(current_stream(device_));
  operation.issue = [this, ready, issue = std::move(operation.issue)](c10d::Backend& gloo, Staging& staging) {
    ready->await([this] { context_.monitor->throw_if_broken("barrier()"); });
    return issue(gloo, staging);
  };
  return context_.host->run(std::move(operation));
}

void GpuEngine::abort() noexcept {
  staged_.abort();
  nccl_.abort();
}

}  // namespace cgx::group
