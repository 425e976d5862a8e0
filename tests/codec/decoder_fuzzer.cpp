// Any bytes are either refused, or decode without fault and to the same bits on every vector path.

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "ops/codec/kernels.h"
#include "ops/codec/message.h"

namespace cgx::codec {
namespace {

using Bytes = std::vector<std::byte>;

void decode(std::span<const std::byte> message, Dtype dtype) {
  const MessageHeader header = parse_message_header(message, message.size());
  if (!std::equal(message.begin(), message.begin() + kMessageHeaderBytes, header.to_bytes().begin()))
    std::abort();

  const Piece piece = {header.settings, header.numel};
  const Source source = {Form::kPacked, message.data() + kMessageHeaderBytes, 0, header.seed};
  Bytes first;
  for (const Kernels* kernels : supported_kernels()) {
    Bytes values(header.numel * size_of(dtype));
    combine_with(*kernels, {&piece, 1}, dtype, {&source, 1}, 1, {Form::kTensor, values.data()});
    if (first.empty()) first = values;
    if (values != first) std::abort();
  }
}

// Few inputs have a header that fits their length. This makes one of the first bytes, and repeats the input
// as blocks.
Bytes behind_valid_header(std::span<const std::byte> input) {
  const auto field = [&](int index) { return std::to_integer<int>(input[index]); };
  const auto codec = static_cast<Codec>(field(0) % 2);
  const int block_size = codec == Codec::kHadamard ? hadamard::kMinSize << field(2) % 6 : 1 + field(2) * 5;
  const MessageHeader header = {{codec, 1 + field(1) % 8, block_size},
                                static_cast<std::uint64_t>(field(3)),
                                field(4) + field(5) % 8 * 256};
  Bytes message(header.message_size());
  for (std::size_t i = 0; i < message.size(); ++i) message[i] = input[i % input.size()];
  std::copy_n(header.to_bytes().begin(), kMessageHeaderBytes, message.begin());
  return message;
}

void decode_or_refuse(std::span<const std::byte> message, Dtype dtype) {
  try {
    decode(message, dtype);
  } catch (const std::invalid_argument&) {
    return;
  }
}

void fuzz(std::span<const std::byte> input) {
  const auto dtype = static_cast<Dtype>(input.size() % 3);
  decode_or_refuse(input, dtype);
  if (input.size() < 8) return;
  Bytes message = behind_valid_header(input);
  decode(message, dtype);
  message[std::to_integer<std::size_t>(input[6]) % kMessageHeaderBytes] = input[7];
  decode_or_refuse(message, dtype);
}

}  // namespace
}  // namespace cgx::codec

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  cgx::codec::fuzz(std::as_bytes(std::span(data, size)));
  return 0;
}
