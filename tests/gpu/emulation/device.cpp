// torch's PrivateUse1 device as two GPUs with deferred streams. Ranks use number 1, so that whatever falls
// back on a thread's first device shows. Copies and the codec's kernel are queued; other ops run on the CPU.

#include "tests/gpu/emulation/device.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "ops/c10d/versions.h"
#include "ops/codec/cuda/job.h"
#include "ops/codec/kernels.h"
#include "ops/group/gpu/kernel.h"

namespace emulated {
namespace {

constexpr c10::DeviceType kType = c10::kPrivateUse1;
constexpr c10::DeviceIndex kOwnDevice = 1;

thread_local c10::DeviceIndex thread_device = 0;
thread_local bool thread_is_relaxed = false;
thread_local StreamId thread_stream = kDefaultStream;

void use_current_device(const char* what) {
  if (thread_device != kOwnDevice) note(std::string("wrong device: ") + what);
}

// Never gives memory back. Where a caching allocator could reuse a block, this one spoils it.
class Memory final : public c10::Allocator {
 public:
  struct Block {
    std::size_t size = 0;
    StreamId stream = kDefaultStream;
    bool kept = false;
    std::int64_t device_bytes = 0;  // none, if it is pinned
  };

  explicit Memory(bool pinned) : pinned_(pinned) {}

  c10::DataPtr allocate(std::size_t size) override {
    void* data = std::memset(operator new (size + 1, std::align_val_t{512}), kSpoiled, size);
    const std::scoped_lock lock(mutex);
    blocks[data] = {size, thread_stream, pinned_, pinned_ ? 0 : static_cast<std::int64_t>(size)};
    live_bytes_ += blocks[data].device_bytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    allocations_ += pinned_ ? 0 : 1;
    return {data, data, release, pinned_ ? c10::Device(c10::kCPU) : c10::Device(kType, thread_device)};
  }

  void copy_data(void* to, const void* from, std::size_t size) const override { std::memcpy(to, from, size); }

  static bool holds(const void* data) {
    const std::scoped_lock lock(mutex);
    const auto after = blocks.upper_bound(data);
    if (after == blocks.begin()) return false;
    const auto& [start, block] = *std::prev(after);
    return data <= static_cast<const std::byte*>(start) + block.size;
  }

  // Of the device's memory: the bytes in use, their peak since the last call, and all allocations so far.
  static std::tuple<std::int64_t, std::int64_t, std::int64_t> take_usage() {
    const std::scoped_lock lock(mutex);
    return {live_bytes_, std::exchange(peak_bytes_, live_bytes_), allocations_};
  }

  static inline std::mutex mutex;
  static inline std::map<const void*, Block> blocks;

 private:
  static constexpr int kSpoiled = 0x5a;

  static void release(void* data) {
    const std::scoped_lock lock(mutex);
    const Block block = blocks.extract(data).mapped();
    live_bytes_ -= block.device_bytes;
    if (!block.kept) queue(block.stream, nullptr, [=] { std::memset(data, kSpoiled, block.size); });
  }

  static inline std::int64_t live_bytes_ = 0;
  static inline std::int64_t peak_bytes_ = 0;
  static inline std::int64_t allocations_ = 0;
  const bool pinned_;
};

Memory device_memory(false);
Memory pinned_memory(true);

c10::Stream wrap(StreamId id, c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, device.has_index() ? device.index() : thread_device}, id);
}

struct Streams final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return {kType, thread_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) thread_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return wrap(thread_stream, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return wrap(kDefaultStream, device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return wrap(new_stream("caller"), device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    static const StreamId for_callbacks = new_stream("callback");
    return wrap(high_priority ? new_stream("side") : for_callbacks, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrap(std::exchange(thread_stream, stream.id()), stream.device());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    use_current_device("an event was recorded");
    if (*event == nullptr) *event = new Point;
    *static_cast<Point*>(*event) = end_of(stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    use_current_device("a stream was held back");
    const Point point = *static_cast<Point*>(event);
    if (point.stream == stream.id()) return;
    if (grants(role_of(stream.id()) + " for " + role_of(point.stream))) queue_wait(stream.id(), point);
  }
  bool queryEvent(void* event) const override {
    use_current_device("an event was queried");
    if (!thread_is_relaxed) note("a query could have spoilt a graph capture");
    return poll(*static_cast<Point*>(event));
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    use_current_device("events were timed");
    TORCH_CHECK(is_reached(*static_cast<Point*>(first)) && is_reached(*static_cast<Point*>(second)),
                "events were timed before the stream had reached them");
    return 1;  // there is no time here, so every span has a millisecond
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    use_current_device("an event was destroyed");
    delete static_cast<Point*>(event);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const Point end = end_of(stream.id());
    if (grants("host for " + role_of(stream.id()) + "'s " + last_name_on(stream.id()))) run_to(end);
  }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { run_everything(); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    const std::scoped_lock lock(Memory::mutex);
    Memory::Block& block = Memory::blocks.at(data.get());
    if (block.stream != stream.id() && grants("allocator for " + role_of(stream.id()))) block.kept = true;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index == kOwnDevice; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  // FSDP frees and refills the storage of gathered weights.
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size) const override {
    TORCH_CHECK(size == 0 || storage.nbytes() == 0,
                "only to empty a storage, or to fill an empty one, is emulated");
    storage.set_data_ptr_noswap(device_memory.allocate(size));
    storage.set_nbytes(size);
  }
};

void check_reach(const void* data) {
  TORCH_CHECK(Memory::holds(data), "the kernel was given memory that a GPU cannot reach");
}

// Of the users' tensors: what `combine` has read and written, and what has had its scales measured.
std::atomic<std::int64_t> bytes_read = 0;
std::atomic<std::int64_t> bytes_written = 0;
std::atomic<std::int64_t> bytes_measured = 0;

std::tuple<std::int64_t, std::int64_t, std::int64_t> take_traffic() {
  return {bytes_read.exchange(0), bytes_written.exchange(0), bytes_measured.exchange(0)};
}

// With the CUDA kernel's demands.
void combine(std::span<const cgx::codec::Piece> pieces, cgx::codec::Dtype dtype,
             std::span<const cgx::codec::Source> sources, float divisor,
             const cgx::codec::Destination& destination) {
  use_current_device("a kernel was launched");
  const auto check = [&](const auto& operand) {
    check_reach(operand.data);
    for (const cgx::codec::Piece& piece : pieces) {
      const auto address =
          reinterpret_cast<std::intptr_t>(operand.data) + piece.packed_offset - operand.origin;
      TORCH_CHECK(operand.form != cgx::codec::Form::kPacked || address % 4 == 0,
                  "a packed piece is misaligned");
    }
  };
  for (const cgx::codec::Source& source : sources) check(source);
  check(destination);
  for (const cgx::codec::Piece& piece : pieces) {
    if (piece.scales.codes != nullptr) check_reach(piece.scales.codes);
    const std::int64_t bytes = piece.numel * static_cast<std::int64_t>(size_of(dtype));
    bytes_read += bytes * std::ranges::count(sources, cgx::codec::Form::kTensor, &cgx::codec::Source::form);
    if (destination.form == cgx::codec::Form::kTensor) bytes_written += bytes;
  }
  const int most = cgx::codec::cuda::pieces_per_launch(sources.size());
  for (auto left = std::ranges::count_if(pieces, &cgx::codec::Piece::numel); left > 0; left -= most)
    note("launch");
  queue(thread_stream, "kernel",
        [=, pieces = std::vector(pieces.begin(), pieces.end()),
         sources = std::vector(sources.begin(), sources.end())] {
          cgx::codec::combine(pieces, dtype, sources, divisor, destination);
        });
}

// Noted once, though the driver's function may take a few launches. tests/codec counts those.
void launch(const char* name, std::function<void()> work) {
  use_current_device("a kernel was launched");
  note(name);
  queue(thread_stream, "kernel", std::move(work));
}

void measure_scales(std::span<const cgx::codec::Matrix> matrices, cgx::codec::Dtype dtype,
                    cgx::codec::scales::ColumnSums* band_sums) {
  check_reach(band_sums);
  for (const auto& [values, scales] : matrices) {
    check_reach(values);
    check_reach(scales.codes);
    bytes_measured += scales.rows * scales.columns * static_cast<std::int64_t>(size_of(dtype));
  }
  launch("scales", [dtype, matrices = std::vector(matrices.begin(), matrices.end())] {
    for (const cgx::codec::Matrix& matrix : matrices)
      cgx::codec::measure_scales(*cgx::codec::supported_kernels().front(), matrix, dtype);
  });
}

std::vector<cgx::codec::Series> reachable(std::span<const cgx::codec::Series> all, const float* result) {
  check_reach(result);
  for (const cgx::codec::Series& series : all) {
    if (series.numel > 0) check_reach(series.values);
  }
  return {all.begin(), all.end()};
}

void write_sketches(std::span<const cgx::codec::Series> all, std::uint64_t seed, float* sums,
                    float* stretch_sums) {
  if (all.empty()) return;
  if (cgx::codec::sketch::stretch_sum_count(all) > 0) check_reach(stretch_sums);
  launch("sketches", [=, all = reachable(all, sums)] { cgx::codec::write_sketches(all, seed, sums); });
}

void write_samples(std::span<const cgx::codec::Series> all, std::uint64_t shift, float* samples) {
  launch("samples", [=, all = reachable(all, samples)] { cgx::codec::write_samples(all, shift, samples); });
}

std::atomic<bool> capturing = false;

bool is_capturing() {
  use_current_device("capture was asked about");
  return capturing;
}

void beside_captures(const std::function<void()>& queries) {
  use_current_device("the capture mode was relaxed");
  thread_is_relaxed = true;
  queries();
  thread_is_relaxed = false;
}

std::string pci_bus_id(int device) {
  if (device != kOwnDevice) note("wrong device: its bus id was read");
  return "0000:00:00.0";
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

std::mutex operators_mutex;
std::vector<std::string> operators;
thread_local bool thread_is_in_operator = false;  // whose copies to the CPU and back a GPU would not make

void count_operator(const std::string& name) {
  const std::scoped_lock lock(operators_mutex);
  if (!thread_is_in_operator) operators.push_back(name);
}

// Each call of one of torch's operators since the last time. On a GPU it would be a launch or a copy.
std::vector<std::string> take_operators() {
  const std::scoped_lock lock(operators_mutex);
  return std::exchange(operators, {});
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  count_operator(to.is_cpu() && !non_blocking ? "aten::copy_ that the host waits for" : "aten::copy_");
  if (to.is_cpu()) {
    note("the host read a tensor");
    run_to(end_of(thread_stream));
    on_host(to).copy_(on_host(from));
  } else {
    const at::Tensor source = from.is_cpu() ? on_host(from).clone() : on_host(from);
    queue(thread_stream, "copy", [source, target = on_host(to)] { target.copy_(source); });
  }
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

// For copies of a tensor's storage, as a checkpoint makes them.
at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, std::int64_t offset, c10::IntArrayRef sizes,
                        c10::IntArrayRef strides) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  strides.empty() ? impl.set_sizes_contiguous(sizes) : impl.set_sizes_and_strides(sizes, strides);
  impl.set_storage_offset(offset);
  return tensor;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  count_operator(op.operator_name().name);
  const bool was_in_operator = std::exchange(thread_is_in_operator, true);
  const auto restore = c10::make_scope_exit([&] { thread_is_in_operator = was_in_operator; });
  at::native::cpu_fallback(op, stack, true);
}

void start() {
  static const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Streams);
  c10::SetAllocator(kType, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  cgx::group::emulate_gpu(
      {combine, measure_scales, write_sketches, write_samples, is_capturing, beside_captures, pci_bus_id});
  thread_device = kOwnDevice;
}

}  // namespace

StreamId current_stream() {
  return thread_stream;
}

at::Tensor on_host(const at::Tensor& tensor) {
  const c10::InferenceMode for_any_thread(false);
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void keep_memory(const at::Tensor& tensor) {
  const std::scoped_lock lock(Memory::mutex);
  Memory::blocks.at(tensor.storage().data()).kept = true;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("resize_", at::native::resize_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// Autocast changes no dtype here.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

#if !CGX_TORCH_AT_LEAST(2, 10)
// torch has this for its own devices alone.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
#endif

TORCH_LIBRARY_FRAGMENT(emulated, library) {
  library.def("start", start);
  library.def("set_capturing", [](bool on) { capturing = on; });
  library.def("take_memory_usage", Memory::take_usage);
  library.def("take_traffic", take_traffic);
  library.def("take_operators", take_operators);
  library.def("hold", hold);
  library.def("omit", omit);
  library.def("take_notes", take_notes);
  library.def("pending_work", pending_work);
  library.def("run_everything", run_everything);
}

}  // namespace emulated
