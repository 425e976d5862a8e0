#include "ops/group/rehearsal.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <iomanip>

#include "base/text.h"
#include "environments/libraries.h"
#include "ops/codec/combine.h"
#include "ops/group/gpu/nccl.h"
#include "ops/group/gpu/stream_event.h"
#include "ops/group/scales.h"

namespace cgx::group {
namespace {

// The test bucket is a matrix, and some values that stay exact.
constexpr std::int64_t kRows = 250;
constexpr std::int64_t kColumns = 264;
constexpr std::int64_t kExactValues = 1000;

// Multiples of 1/1024 below 2, whose sums in float32 are exact in any order. torch's generators are the
// user's.
at::Tensor test_values(int rank) {
  at::Tensor values =
      at::empty({kRows * kColumns + kExactValues}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  auto* const data = values.data_ptr<float>();
  for (std::int64_t i = 0; i < values.numel(); ++i) {
    data[i] = static_cast<float>(static_cast<int>(codec::mix(rank, i) % 4096) - 2048) / 1024;
  }
  return values;
}

// As in a real bucket, a parameter that ends in a short block lies beside one that stays exact.
Compression compression_of(const at::Tensor& values, const codec::Settings& settings, bool asks_for_mpi) {
  return {.parameters = {{values.numel() - kExactValues, settings, 1}, {kExactValues, {}, 2}},
          .average = !settings.exact(),
          .asks_for_mpi = asks_for_mpi};
}

// Every rank measures rank 0's matrix, so that all have the same scales. Returns their memory.
at::Tensor add_scales(Compression& compression, at::ScalarType dtype, const at::Device& device) {
  collective::Parameter& matrix = compression.parameters[0];
  if (matrix.settings.exact()) return {};
  const at::Tensor values = test_values(0).to(dtype).to(device);
  at::Tensor codes = at::empty({kRows + kColumns}, values.options().dtype(at::kByte));
  matrix.scales = {codes.mutable_data_ptr<std::uint8_t>(), kRows, kColumns};
  measure_scales(std::array{codec::Matrix{static_cast<std::byte*>(values.mutable_data_ptr()), matrix.scales}},
                 values);
  return codes;
}

// The largest of each number over the ranks.
std::vector<double> largest(Group& group, std::vector<double> numbers) {
  const at::Tensor view = at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble);
  const at::Tensor copy = view.clone();  // a call that fails may outlive the vector
  group.all_reduce_exactly({copy}, {.reduceOp = c10d::ReduceOp::MAX})->wait();
  view.copy_(copy);
  return numbers;
}

void compare_with_cpu(Group& group, const at::Device& device, const TestBucket& bucket, bool asks_for_mpi) {
  const control::Membership& membership = group.membership();
  const bool is_exact = bucket.settings.exact();
  const at::Tensor expected = test_values(membership.rank).to(bucket.dtype);
  const at::Tensor actual = expected.to(device);
  Compression compression = compression_of(actual, bucket.settings, asks_for_mpi);
  const at::Tensor scales_on_gpu = add_scales(compression, bucket.dtype, device);
  group.all_reduce(actual, compression)->wait();

  // The same plan, with the CPU's kernels and over Gloo.
  Route route =
      group.route_for(is_exact ? Traffic::Class::kExact : Traffic::Class::kCompressed, device, asks_for_mpi);
  route = {.pipelined = true, .compressed = route.compressed, .packs_offers = route.packs_offers};
  const at::Tensor scales_on_cpu = add_scales(compression, bucket.dtype, at::kCPU);
  group.all_reduce_by(route, expected, compression)->wait();

  std::vector<double> is_wrong(membership.size());
  is_wrong[membership.rank] = at::equal(actual.cpu(), expected) ? 0 : 1;
  is_wrong = largest(group, is_wrong);
  std::vector<int> ranks;
  for (int rank = 0; rank < membership.size(); ++rank) {
    if (is_wrong[rank] != 0) ranks.push_back(rank);
  }
  if (ranks.empty()) return;
  const char* const advice = is_exact ? "Nothing was compressed, so the fault is in the GPUs' links or "
                                        "driver. Try NCCL_P2P_DISABLE=1, and run nccl-tests"
                                      : "The fault is in cgx's GPU kernels, or in how the packed bytes "
                                        "travel. Pass bits=32 to train with "
                                        "NCCL's own all-reduce, and send us the report of `make gpu-check`";
  throw c10::DistBackendError(
      concat("cgx: the rehearsal's all-reduce (", c10::getDtypeNames(bucket.dtype).first, ", ",
             codec::describe(bucket.settings), ") gave a wrong result on ", membership.describe(ranks),
             ": the GPU's bits differ from the CPU's. ", advice));
}

}  // namespace

Measurement time_all_reduce(Group& group, const at::Device& device, const TestBucket& bucket,
                            bool asks_for_mpi, double seconds, std::int64_t most_bytes) {
  const auto seconds_of = [&](const auto& start) {
    const auto began = std::chrono::steady_clock::now();
    start()->wait();
    if (!device.is_cpu()) current_stream(device).synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  };
  const at::Tensor pattern = test_values(group.membership().rank).to(bucket.dtype).to(device);
  return measure(most_bytes, seconds, [&](std::int64_t bytes, bool with_exact) {
    const std::int64_t numel = bytes / pattern.element_size();
    const at::Tensor values = pattern.expand({numel / pattern.numel() + 1, -1}).flatten().narrow(0, 0, numel);
    const auto exactly = [&] {
      return group.all_reduce_exactly({values}, {.reduceOp = c10d::ReduceOp::AVG});
    };
    const auto packed = [&] {
      return group.all_reduce(values, compression_of(values, bucket.settings, asks_for_mpi));
    };
    std::vector<double> times(std::size_t{2} * Runs::kCount);
    for (int run = 0; run < Runs::kCount; ++run) {
      if (with_exact) times[run] = seconds_of(exactly);
      times[Runs::kCount + run] = seconds_of(packed);
    }
    times = largest(group, times);
    Runs runs;
    std::copy_n(times.begin(), Runs::kCount, runs.exact.begin());
    std::copy_n(times.begin() + Runs::kCount, Runs::kCount, runs.compressed.begin());
    return runs;
  });
}

std::string rehearse(Group& group, const at::Device& device, const std::vector<TestBucket>& buckets,
                     bool asks_for_mpi) {
  if (device.is_cpu() || group.membership().size() == 1) return "";
  const at::NoGradGuard no_grad;
  compare_with_cpu(group, device, {at::kFloat, {}}, asks_for_mpi);
  const std::string passed = "rehearsal: the GPUs give the CPU's bits";
  if (buckets.empty() || !group.route_for(Traffic::Class::kCompressed, device, asks_for_mpi).compressed) {
    const char* const reason =
        "\nNVLink joins them, so gradients travel exactly; CGX_INTRA_COMPRESS=1 compresses them";
    return passed + (group.has_found_nvlink() ? reason : "");
  }
  for (const TestBucket& bucket : buckets) compare_with_cpu(group, device, bucket, asks_for_mpi);

  constexpr double kSeconds = 1.2;
  const Measurement measured = time_all_reduce(group, device, buckets[0], asks_for_mpi, kSeconds);
  const bool by_nccl = group.route_for(Traffic::Class::kOther, device).uses(Link::kNccl);
  const bool is_slower = measured.compressed_seconds > measured.exact_seconds;
  const std::string remark = by_nccl ? environments::remark_on_channels({}, kMostPipelineChannels) : "";
  return concat(remark, remark.empty() ? "" : "\n", passed, "\n",
                is_slower ? "compression is slower here: " : "", std::setprecision(2), measured.mebibytes(),
                " MiB take ", std::fixed, 1e3 * measured.compressed_seconds, " ms compressed and ",
                1e3 * measured.exact_seconds, " ms by ", by_nccl ? "NCCL" : "Gloo", "'s all-reduce",
                is_slower ? ". Pass bits=32" : "");
}

std::string measure_bandwidth(Group& group, const at::Device& device) {
  const int ranks = group.membership().size();
  if (ranks == 1) return "There is one process, so there is no link to measure.";
  constexpr double kSeconds = 15;
  constexpr double kExampleBytes = 4 * 100e6;
  constexpr double kWorthwhileSpeedup = 1.2;
  const Measurement measured = time_all_reduce(group, device, kDefaultTestBucket, false, kSeconds);
  const auto [bytes, exact, compressed] = measured;
  const double gigabits = 2.0 * (ranks - 1) / ranks * static_cast<double>(bytes) * 8 / exact / 1e9;
  const double buckets = kExampleBytes / static_cast<double>(bytes);
  const auto rounded = [](double number, int digits) { return concat(std::setprecision(digits), number); };
  const auto milliseconds = [](double seconds) {
    return concat(std::fixed, std::setprecision(1), std::setw(8), 1e3 * seconds, " ms  (");
  };
  const std::string verdict = exact > kWorthwhileSpeedup * compressed
                                  ? "Compression pays here, unless a step computes for much longer than " +
                                        rounded(exact * buckets, 3) + " s."
                                  : "Compression does not pay here. Use CgxStrategy(bits=32).";
  return concat("All-reduce of ", rounded(measured.mebibytes(), 2), " MiB of float32 on ", ranks,
                " ranks:\n  exact   ", milliseconds(exact), rounded(gigabits, 3),
                " Gbit/s per rank)\n  4 bits  ", milliseconds(compressed), rounded(exact / compressed, 2),
                "x as fast)\nWith 100 M parameters, a step's gradients would take ",
                rounded(exact * buckets, 3), " s exact and ", rounded(compressed * buckets, 3),
                " s at 4 bits.\n", verdict);
}

}  // namespace cgx::group
