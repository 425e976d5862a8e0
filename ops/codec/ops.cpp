// torch.ops.cgx.quantize and dequantize: the only file of the codecs that knows about tensors.

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "ops/codec/cuda/driver.h"
#include "ops/codec/kernels.h"
#include "ops/codec/message.h"

namespace cgx::codec {
namespace {

constexpr auto kHeaderSize = static_cast<std::int64_t>(kMessageHeaderBytes);

// The torch-free code throws std::invalid_argument, which would reach Python as a RuntimeError.
template <typename Parse>
auto or_value_error(Parse parse) {
  try {
    return parse();
  } catch (const std::invalid_argument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  }
}

Dtype checked_dtype(at::ScalarType type, const char* what) {
  if (type == at::kHalf) return Dtype::kFloat16;
  if (type == at::kBFloat16) return Dtype::kBFloat16;
  TORCH_CHECK_VALUE(type == at::kFloat, what, " must be float32, float16 or bfloat16, got ",
                    c10::getDtypeNames(type).first);
  return Dtype::kFloat32;
}

Settings checked_settings(std::int64_t bits, std::int64_t block_size, std::string_view codec) {
  return or_value_error([&] { return parse_compressed_settings(bits, codec, block_size); });
}

void check_packed(const at::Tensor& packed) {
  TORCH_CHECK_VALUE(packed.scalar_type() == at::kByte && packed.dim() == 1,
                    "packed must be the 1-D uint8 tensor that cgx::quantize returned, got a ", packed.dim(),
                    "-D ", c10::getDtypeNames(packed.scalar_type()).first, " tensor");
}

const std::byte* bytes_in(const at::Tensor& tensor) {
  return static_cast<const std::byte*>(tensor.const_data_ptr());
}

std::byte* writable_bytes_in(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.mutable_data_ptr());
}

// The first touch of a new tensor's small pages takes several times as long as decoding into them. Like
// NumPy, ask for huge ones; where the kernel declines, nothing else changes.
at::Tensor new_result(std::int64_t numel, const at::TensorOptions& options) {
  constexpr std::uintptr_t kHugePage = 2 << 20;
  at::Tensor result = at::empty({numel}, options);
  const auto address = reinterpret_cast<std::uintptr_t>(result.const_data_ptr());
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + result.nbytes()) / kHugePage * kHugePage;
  if (result.is_cpu() && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  return result;
}

void combine_on_gpu(at::Device device, std::span<const Piece> pieces, Dtype dtype,
                    std::span<const Source> sources, float divisor, const Destination& destination) {
  const cuda::Driver& driver = cuda::load_driver();
  const c10::DeviceGuard guard(device);
  driver.combine(pieces, dtype, sources, divisor, destination);
}

// Runs task(0) to task(count - 1) on torch's intra-op threads. at::parallel_for is inline OpenMP, and would
// bring this compiler's runtime in beside torch's. TensorIterator's loop was compiled with torch's own.
void run_on_torch_threads(std::int64_t count, c10::function_ref<void(std::int64_t)> task) {
  const at::Tensor indices = at::arange(count, at::kLong);
  auto iterator = at::TensorIteratorConfig().add_const_input(indices).build();
  const auto loop = [&](char** data, const std::int64_t* strides, std::int64_t size, std::int64_t /*rows*/) {
    for (std::int64_t i = 0; i < size; ++i)
      task(*reinterpret_cast<const std::int64_t*>(data[0] + i * strides[0]));
  };
  iterator.for_each(at::TensorIteratorBase::loop2d_t(loop), /*grain_size=*/1);
}

// Encodes or decodes a whole tensor.
void convert(at::Device device, const MessageHeader& header, Dtype dtype, const Source& source,
             const Destination& destination) {
  constexpr std::int64_t kLeastPerThread = 1 << 16;
  const Settings& settings = header.settings;
  const Piece whole = {settings, header.numel};
  if (device.is_cuda()) return combine_on_gpu(device, {&whole, 1}, dtype, {&source, 1}, 1, destination);
  const std::int64_t tasks = std::min<std::int64_t>(at::get_num_threads(), header.numel / kLeastPerThread);
  if (tasks <= 1) return combine({&whole, 1}, dtype, {&source, 1}, 1, destination);

  const std::int64_t blocks = divide_up(header.numel, settings.block_size);
  run_on_torch_threads(tasks, [&](std::int64_t task) {
    Piece part = whole;
    part.first_block = blocks * task / tasks;
    const std::int64_t begin = part.first_block * settings.block_size;
    part.numel = std::min(header.numel, blocks * (task + 1) / tasks * settings.block_size) - begin;
    part.tensor_offset = begin * static_cast<std::int64_t>(size_of(dtype));
    part.packed_offset = part.first_block * block_bytes(settings, settings.block_size);
    combine({&part, 1}, dtype, {&source, 1}, 1, destination);
  });
}

at::Tensor quantize(const at::Tensor& x, std::int64_t bits, std::int64_t block_size, std::string_view codec,
                    std::int64_t seed) {
  const Dtype dtype = checked_dtype(x.scalar_type(), "x");
  const MessageHeader header = {checked_settings(bits, block_size, codec), static_cast<std::uint64_t>(seed),
                                x.numel()};
  const at::Tensor values = x.contiguous();
  at::Tensor packed =
      new_result(static_cast<std::int64_t>(header.message_size()), x.options().dtype(at::kByte));

  auto start = header.to_bytes();
  if (packed.is_cpu()) {
    std::copy(start.begin(), start.end(), writable_bytes_in(packed));
  } else {
    // CUDA stages a copy from pageable memory before it returns.
    packed.narrow(0, 0, kHeaderSize)
        .copy_(at::from_blob(start.data(), {kHeaderSize}, at::kByte), /*non_blocking=*/true);
  }
  convert(x.device(), header, dtype, {Form::kTensor, bytes_in(values)},
          {Form::kPacked, writable_bytes_in(packed) + kHeaderSize, 0, header.seed});
  return packed;
}

at::Tensor dequantize(const at::Tensor& packed, std::int64_t numel, at::ScalarType type) {
  check_packed(packed);
  const Dtype dtype = checked_dtype(type, "dtype");
  at::Tensor message = packed.contiguous();
  if (message.is_cuda() && reinterpret_cast<std::uintptr_t>(bytes_in(message)) % 4 != 0)
    message = message.clone();

  const std::int64_t start_size = std::min(message.numel(), kHeaderSize);
  const at::Tensor start = message.is_cpu() ? message : message.narrow(0, 0, start_size).cpu();
  const MessageHeader header = or_value_error([&] {
    return parse_message_header({bytes_in(start), static_cast<std::size_t>(start_size)}, message.numel());
  });
  TORCH_CHECK_VALUE(numel == header.numel, "numel must be the ", header.numel,
                    " values that were packed, got ", numel);

  at::Tensor values = new_result(numel, packed.options().dtype(type));
  convert(packed.device(), header, dtype, {Form::kPacked, bytes_in(message) + kHeaderSize, 0, header.seed},
          {Form::kTensor, writable_bytes_in(values)});
  return values;
}

// packed_size without a branch on the length, so that one compiled graph serves every length.
c10::SymInt symbolic_packed_size(const Settings& settings, const c10::SymInt& numel) {
  const std::int64_t size = settings.block_size;
  const c10::SymInt rest = numel % size;
  const auto if_rest_exceeds = [&](std::int64_t count, std::int64_t bytes) {
    return (rest + (size - 1 - count)) / size * bytes;
  };
  const CodecTraits& codec = traits_of(settings.codec);
  c10::SymInt total = numel / size * block_bytes(settings, size) + if_rest_exceeds(0, codec.header_bytes);
  if (!codec.power_of_two) return total + (rest * settings.bits + 31) / 32 * 4;
  total += if_rest_exceeds(0, code_bytes(codec.min_block_size, settings.bits));
  for (std::int64_t half = codec.min_block_size; half < size; half *= 2) {
    total += if_rest_exceeds(half, code_bytes(half, settings.bits));
  }
  return total;
}

at::Tensor quantize_meta(const at::Tensor& x, std::int64_t bits, std::int64_t block_size,
                         std::string_view codec, c10::SymInt /*seed*/) {
  checked_dtype(x.scalar_type(), "x");
  const c10::SymInt size = symbolic_packed_size(checked_settings(bits, block_size, codec), x.sym_numel());
  return at::empty_symint({size + kHeaderSize}, x.options().dtype(at::kByte));
}

at::Tensor dequantize_meta(const at::Tensor& packed, c10::SymInt numel, at::ScalarType type) {
  check_packed(packed);
  checked_dtype(type, "dtype");
  return at::empty_symint({std::move(numel)}, packed.options().dtype(type));
}

const Kernels& kernels_named(std::optional<std::string_view> name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (!name || kernels->name == *name) return *kernels;
  }
  C10_THROW_ERROR(ValueError, c10::str("This processor has no vector path '", *name, "'"));
}

// One call of `combine` that allocates no tensor, for tests and benchmarks. Piece i has numels[i] values of
// bits[i] bits, and the pieces lie end to end. A uint8 operand holds them packed, with no header and seed 0.
// With `scales`, as cgx::_measure_scales gives them, the only piece is a matrix of so many `columns`.
void combine_tensors(at::TensorList sources, const at::Tensor& destination, at::IntArrayRef numels,
                     at::IntArrayRef bits, std::int64_t block_size, std::string_view codec,
                     at::ScalarType type, double divisor, std::optional<std::string_view> path,
                     const std::optional<at::Tensor>& scales, std::int64_t columns) {
  const Dtype dtype = checked_dtype(type, "dtype");
  TORCH_CHECK_VALUE(!sources.empty() && numels.size() == bits.size(),
                    "Needs a source, and a width for each piece");
  std::vector<Piece> pieces;
  Piece next;
  for (std::size_t i = 0; i < numels.size(); ++i, ++next.key) {
    TORCH_CHECK_VALUE(numels[i] >= 0 && numels[i] >> 40 == 0, "A piece must have under 2^40 values, got ",
                      numels[i]);
    next.settings = or_value_error([&] { return parse_settings(bits[i], codec, block_size); });
    next.numel = numels[i];
    pieces.push_back(next);
    next.tensor_offset += next.numel * static_cast<std::int64_t>(size_of(dtype));
    next.packed_offset += static_cast<std::int64_t>(packed_size(next.settings, dtype, next.numel));
  }

  if (scales) {
    TORCH_CHECK_VALUE(
        pieces.size() == 1 && !pieces[0].settings.exact() && columns > 0 && numels[0] % columns == 0 &&
            scales->scalar_type() == at::kByte && scales->is_contiguous() &&
            scales->numel() == numels[0] / columns + columns && scales->device() == destination.device(),
        "Scales must be a byte for each row and each column of one compressed piece, on its device");
    pieces[0].scales = {scales->mutable_data_ptr<std::uint8_t>(), numels[0] / columns, columns};
  }

  const auto form_of = [&](const at::Tensor& operand) {
    const bool packed = operand.scalar_type() == at::kByte;
    const std::size_t size = packed ? next.packed_offset : next.tensor_offset;
    TORCH_CHECK_VALUE((packed ? operand.storage_offset() % 4 == 0 : operand.scalar_type() == type) &&
                          operand.is_contiguous() && operand.nbytes() >= size &&
                          operand.device() == destination.device(),
                      "An operand must be ", size, " aligned, contiguous bytes of uint8 or the dtype on ",
                      destination.device());
    return packed ? Form::kPacked : Form::kTensor;
  };
  std::vector<Source> from;
  for (const at::Tensor& source : sources) from.push_back({form_of(source), bytes_in(source)});
  const Destination to = {form_of(destination), writable_bytes_in(destination)};
  if (destination.is_cuda()) {
    combine_on_gpu(destination.device(), pieces, dtype, from, static_cast<float>(divisor), to);
  } else {
    combine_with(kernels_named(path), pieces, dtype, from, static_cast<float>(divisor), to);
  }
}

std::vector<std::string> vector_paths() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
  return names;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cgx, library) {
  library.def("quantize(Tensor x, int bits, int block_size, str codec, SymInt seed) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def("dequantize(Tensor packed, SymInt numel, ScalarType dtype) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def(
      "_combine(Tensor[] sources, Tensor(a!) destination, int[] numels, int[] bits, int block_size, "
      "str codec, ScalarType dtype, float divisor=1., str? path=None, Tensor? scales=None, int columns=0) -> "
      "()");
  library.def("_vector_path", [] { return vector_paths().front(); });
  library.def("_vector_paths", &vector_paths);

  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("quantize", torch::dispatch(key, &quantize));
    library.impl("dequantize", torch::dispatch(key, &dequantize));
    library.impl("_combine", torch::dispatch(key, &combine_tensors));
  }
  library.impl("quantize", torch::dispatch(c10::DispatchKey::Meta, &quantize_meta));
  library.impl("dequantize", torch::dispatch(c10::DispatchKey::Meta, &dequantize_meta));
  // Bytes have no gradient.
  library.impl("quantize",
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace cgx::codec
