// Checks the table of kernels that CGX_KERNELS names against the reference, then decodes the messages on
// standard input, one to a line as bytes in hex with spaces between, to float32 on standard output. It needs
// no test framework, so that a bare cross compiler can build it.

#include <cstdio>
#include <string>
#include <vector>

#include "ops/codec/kernels.h"
#include "ops/codec/message.h"
#include "tests/codec/cases.h"

namespace cgx::codec::testing {
namespace {

bool agrees_with_reference() {
  const auto candidate = [](const auto&... arguments) { combine_with(CGX_KERNELS, arguments...); };
  for (const auto& cases :
       {every_width_and_dtype(), every_block_size(), every_use_of_scales(), random_cases(300)}) {
    for (const Case& test : cases) {
      const std::string difference = compare_with_reference(test, candidate);
      if (difference.empty()) continue;
      std::fprintf(stderr, "%s\n", difference.c_str());
      return false;
    }
  }
  const std::string difference = compare_scales_with_reference(CGX_KERNELS);
  std::fputs(difference.c_str(), stderr);
  return difference.empty();
}

void decode_lines() {
  std::vector<std::byte> message;
  unsigned byte = 0;
  while (std::scanf("%2x", &byte) == 1) {
    message.push_back(static_cast<std::byte>(byte));
    if (std::getchar() != '\n') continue;
    const MessageHeader header = parse_message_header(message, message.size());
    const Piece piece = {header.settings, header.numel};
    const Source source = {Form::kPacked, message.data() + kMessageHeaderBytes, 0, header.seed};
    std::vector<std::byte> values(header.numel * sizeof(float));
    combine_with(CGX_KERNELS, {&piece, 1}, Dtype::kFloat32, {&source, 1}, 1, {Form::kTensor, values.data()});
    std::fwrite(values.data(), 1, values.size(), stdout);
    message.clear();
  }
}

}  // namespace
}  // namespace cgx::codec::testing

int main() {
  if (!cgx::codec::testing::agrees_with_reference()) return 1;
  cgx::codec::testing::decode_lines();
}
