#pragma once

// Tries a group's all-reduce on made-up values. All ranks must make these calls, and get the same figures.

#include <string>
#include <vector>

#include "ops/group/group.h"
#include "ops/group/measurement.h"

namespace cgx::group {

struct TestBucket {
  at::ScalarType dtype;
  codec::Settings settings;
  bool operator==(const TestBucket&) const = default;
};
inline constexpr TestBucket kDefaultTestBucket = {at::kFloat, {codec::Codec::kHadamard, 4, 256}};

// Before a GPU's first gradient, while its memory is still free: makes the communicators, reduces a bucket of
// each kind, compares it with the CPU's bits, and times the first against the exact all-reduce. Returns lines
// for the summary, and throws on every rank if any has a wrong result. Does nothing on the CPU.
std::string rehearse(Group& group, const at::Device& device, const std::vector<TestBucket>& buckets,
                     bool asks_for_mpi);

// Times the exact and the compressed all-reduce in turns, at the sizes that `measure` chooses.
Measurement time_all_reduce(Group& group, const at::Device& device, const TestBucket& bucket,
                            bool asks_for_mpi, double seconds, std::int64_t most_bytes = kBucketBytes);

// The report of `doctor --bandwidth`.
std::string measure_bandwidth(Group& group, const at::Device& device);

}  // namespace cgx::group
