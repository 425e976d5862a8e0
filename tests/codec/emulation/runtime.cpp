#include <cuda_runtime.h>
#include <ucontext.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

dim3 threadIdx;
dim3 blockIdx;

namespace emulation {
namespace {

constexpr unsigned kLanes = 32;
constexpr int kEnd = -1;  // the line at which threads meet when they return

// Runs the threads of one warp at a time, each handing over to the next in a ring.
class Warp {
 public:
  static Warp& instance() {
    static Warp warp;
    return warp;
  }

  void run(unsigned first_thread, const std::function<void()>& thread) {
    thread_ = &thread;
    first_thread_ = first_thread;
    meetings_ = 0;
    for (unsigned lane = 0; lane < kLanes; ++lane) prepare(lane);
    threadIdx.x = first_thread;
    swapcontext(&host_, fibers_.data());
  }

  const unsigned* meet(unsigned mask, unsigned word, int line) {
    const unsigned lane = threadIdx.x % kLanes;
    if (lane == 0) line_ = line;
    if (mask != 0xffffffff || line != line_) {
      std::fprintf(stderr, "Lane %u waits at line %d with mask %x, and lane 0 at line %d\n", lane, line, mask,
                   line_);
      std::abort();
    }
    // The first threads bring their next words while the last have yet to read these.
    auto& words = words_[meetings_ % 2];
    words[lane] = word;
    if (lane == kLanes - 1) ++meetings_;
    threadIdx.x = first_thread_ + (lane + 1) % kLanes;
    if (line != kEnd) swapcontext(&fibers_[lane], &fibers_[(lane + 1) % kLanes]);
    return words.data();
  }

 private:
  static void run_thread() {
    (*instance().thread_)();
    instance().meet(0xffffffff, 0, kEnd);
  }

  void prepare(unsigned lane) {
    ucontext_t& fiber = fibers_[lane];
    stacks_[lane].resize(256 << 10);
    getcontext(&fiber);
    fiber.uc_stack = {stacks_[lane].data(), 0, stacks_[lane].size()};
    fiber.uc_link = lane + 1 < kLanes ? &fibers_[lane + 1] : &host_;
    makecontext(&fiber, run_thread, 0);
    fiber.uc_stack = {};  // or AddressSanitizer forgets this stack's red zones at every switch
  }

  const std::function<void()>* thread_ = nullptr;
  unsigned first_thread_ = 0;
  unsigned meetings_ = 0;
  int line_ = 0;
  std::array<std::array<unsigned, kLanes>, 2> words_{};
  ucontext_t host_{};
  std::array<ucontext_t, kLanes> fibers_{};
  std::array<std::vector<char>, kLanes> stacks_;
};

}  // namespace

CUstream_st stream;
cudaError_t next_launch_error = cudaSuccess;

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  if (next_launch_error != cudaSuccess) return std::exchange(next_launch_error, cudaSuccess);
  if (config.gridDim.x == 0 || config.blockDim.x % kLanes != 0) return cudaErrorInvalidConfiguration;
  ++config.stream->launches;
  config.stream->pending.emplace_back([config, thread] {
    for (blockIdx.x = 0; blockIdx.x < config.gridDim.x; ++blockIdx.x) {
      for (unsigned first = 0; first < config.blockDim.x; first += kLanes)
        Warp::instance().run(first, thread);
    }
  });
  return cudaSuccess;
}

const unsigned* meet(unsigned mask, unsigned word, int line) {
  return Warp::instance().meet(mask, word, line);
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t /*error*/) {
  return "an emulated error";
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  for (const auto& work : std::exchange(stream->pending, {})) work();
  return cudaSuccess;
}
