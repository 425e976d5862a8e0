// Whatever the store holds, the decoders give something safe to use or a Refusal.

#include <cstdlib>

#include "environments/messages.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

void use(const Layout& layout) {
  if (decode_verdict(encode(layout)) != layout || describe(layout).empty()) std::abort();
}

void decode(const std::string& bytes) {
  refusal_of([&] { use(decode_verdict(bytes)); });
  refusal_of([&] {
    const auto members = decode_members(bytes);
    describe_absent(members, 4, {"a", "b"});
    use(arrange(members));
  });
}

// Random bytes seldom get past the first fields, so they also serve as edits to true messages.
void fuzz(const std::string& input) {
  std::vector<Member> members(3);
  std::string list;
  for (int rank = 0; Member & member : members) {
    member.rank = rank++;
    member.world_size = 3;
    member.host = rank == 1 ? "a" : "b";
    member.gpus = {{0, "GPU-0"}, {1, "GPU-1"}};
    list += encode(member);
  }
  decode(input);
  for (std::string bytes : {list, encode(arrange(members))}) {
    for (std::size_t edit = 0; edit + 1 < input.size(); edit += 2) {
      bytes[static_cast<unsigned char>(input[edit]) % bytes.size()] = input[edit + 1];
    }
    decode(bytes);
  }
}

}  // namespace
}  // namespace cgx::environments

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  cgx::environments::fuzz({data, data + size});
  return 0;
}
