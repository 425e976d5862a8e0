// Whatever the store holds, the decoders give something safe to use or a Refusal.

#include <cstdlib>

#include "base/record.h"
#include "environments/roll_call.h"
#include "tests/launch/refusal.h"

namespace cgx::environments {
namespace {

void use(const JobLayout& layout) {
  if (read_verdict(to_record<Verdict>(layout)) != layout || describe(layout).empty()) std::abort();
}

void decode(const std::string& bytes) {
  refusal_of([&] { use(read_verdict(bytes)); });
  refusal_of([&] {
    const auto reports = read_reports(bytes);
    describe_absent(reports, 4, {"a", "b"});
    use(arrange(reports));
  });
}

// Random bytes seldom get past the first fields, so they also serve as edits to true messages.
void fuzz(const std::string& input) {
  std::vector<Report> reports(3);
  std::string list;
  for (int rank = 0; Report & report : reports) {
    report.rank = rank++;
    report.world_size = 3;
    report.host = rank == 1 ? "a" : "b";
    report.gpus = {{0, "GPU-0"}, {1, "GPU-1"}};
    list += to_record(report);
  }
  decode(input);
  for (std::string bytes : {list, to_record<Verdict>(arrange(reports))}) {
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
