#include "ops/transport/mpi/runtime.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <future>
#include <vector>

#include "ops/transport/mpi/launcher.h"

namespace cgx::transport::mpi {
namespace {

struct State {
  std::mutex starting;
  std::shared_future<void> started;
  int rank = 0;
  int world_size = 0;

  std::mutex access;
  bool ended = false;
  MPI_Comm world = MPI_COMM_NULL;
  int largest_tag = 0;

  // For an MPI of our own.
  pid_t owner = 0;
  std::promise<void> exiting;
  std::promise<void> finalized;
};

// Never destroyed: other threads may outlive the static destructors.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

bool ask(int (*question)(int*)) {
  int answer = 0;
  question(&answer);
  return answer != 0;
}

void end_access() {
  const std::lock_guard lock(state().access);
  state().ended = true;
}

// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, whoever calls it.
void end_access_at_finalize() {
  const auto deleted = [](MPI_Comm, int, void*, void*) {
    end_access();
    return MPI_SUCCESS;
  };
  int key = 0;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, deleted, &key, nullptr), "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
}

void finalize_at_exit(int status, void* /*unused*/) {
  if (getpid() != state().owner) return;  // a forked child
  end_access();
  const bool still_starting = state().started.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (status != 0 || still_starting) return;
  state().exiting.set_value();
  state().finalized.get_future().wait();
}

void initialize() {
  // By default Open MPI's MPI_Finalize waits for all ranks. One that left early would then hang, and with it
  // the others, which would never see it go.
  setenv("OMPI_MCA_async_mpi_finalize", "1", /*replace=*/0);
  int provided = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
  state().owner = getpid();
  on_exit(finalize_at_exit, nullptr);
}

void check_threads_and_size(int world_size) {
  int level = 0;
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_MULTIPLE) {
    throw std::runtime_error("MPI runs at thread level " + std::to_string(level) +
                             ", but lightning-cgx calls it from its own threads and needs "
                             "MPI_THREAD_MULTIPLE. If the program starts "
                             "MPI, ask for that level (mpi4py.rc.thread_level = 'multiple', its default).");
  }
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  check_world_size(size, world_size);
}

// Runs a collective without spinning, and without keeping the program from finalizing MPI meanwhile.
void await(const char* action, const std::function<int(MPI_Request*)>& begin) {
  MPI_Request request = MPI_REQUEST_NULL;
  {
    const Access access;
    check(begin(&request), action);
  }
  const auto finished = [&] {
    const Access access;
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), action);
    return done != 0;
  };
  Patience{std::chrono::milliseconds::max()}.wait(finished, [&] { return action; });
}

// Not MPI_Comm_create_group: Open MPI's sends ordinary messages, which a receive of the program can take.
MPI_Comm private_world() {
  MPI_Comm world = MPI_COMM_NULL;
  await("MPI_Comm_idup",
        [&](MPI_Request* request) { return MPI_Comm_idup(MPI_COMM_WORLD, &world, request); });
  check(MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return world;
}

[[noreturn]] void refuse_rank(int mpi_rank, int rank) {
  throw std::runtime_error("MPI's world is not torch's: MPI's rank " + std::to_string(mpi_rank) +
                           " is torch's rank " + std::to_string(rank) +
                           ". Take RANK from the MPI launcher (OMPI_COMM_WORLD_RANK under mpirun).");
}

// Compares every process's two ranks, so that all of them refuse and not only those that differ.
void check_ranks(MPI_Comm world, int rank, int world_size) {
  std::vector<int> ranks(world_size);
  await("MPI_Iallgather", [&](MPI_Request* request) {
    return MPI_Iallgather(&rank, 1, MPI_INT, ranks.data(), 1, MPI_INT, world, request);
  });
  for (int mpi_rank = 0; mpi_rank < world_size; ++mpi_rank) {
    if (ranks[mpi_rank] != mpi_rank) refuse_rank(mpi_rank, ranks[mpi_rank]);
  }
}

void join_world(int rank, int world_size) {
  check_threads_and_size(world_size);
  end_access_at_finalize();
  MPI_Comm world = private_world();
  check_ranks(world, rank, world_size);
  int* largest_tag = nullptr;
  int found = 0;
  check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &largest_tag, &found), "MPI_Comm_get_attr");
  const std::lock_guard lock(state().access);
  state().world = world;
  state().largest_tag = *largest_tag;
}

// Has a thread to itself because MPI_Init blocks beyond any deadline, and because the thread that started
// MPI must be the one that ends it.
void run_lifetime(std::promise<void> started, int rank, int world_size) {
  try {
    if (!ask(MPI_Initialized)) initialize();
    join_world(rank, world_size);
    started.set_value();
  } catch (...) {
    started.set_exception(std::current_exception());
  }
  if (state().owner == 0) return;
  state().exiting.get_future().wait();
  if (!ask(MPI_Finalized)) MPI_Finalize();
  state().finalized.set_value();
}

[[noreturn]] void refuse_finalized() {
  throw std::runtime_error("MPI has been finalized. Finalize it only after the last use of lightning-cgx.");
}

std::shared_future<void> start_once(int rank, int world_size) {
  const std::lock_guard lock(state().starting);
  if (ask(MPI_Finalized)) refuse_finalized();
  if (!state().started.valid()) {
    if (ask(MPI_Initialized)) {
      check_threads_and_size(world_size);
    } else {
      check_launcher(world_size);
    }
    std::promise<void> started;
    state().started = started.get_future().share();
    state().rank = rank;
    state().world_size = world_size;
    std::thread(run_lifetime, std::move(started), rank, world_size).detach();
  }
  check_world_size(state().world_size, world_size);
  if (rank != state().rank) refuse_rank(state().rank, rank);
  return state().started;
}

}  // namespace

void start(int rank, int world_size, const Patience& patience) {
  const auto started = start_once(rank, world_size);
  patience.wait([&] { return started.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
                [&] {
                  return "MPI to start. All " + std::to_string(world_size) +
                         " processes must start it, also those outside a group that uses it.";
                });
  started.get();
}

Access::Access() : lock_(state().access), world_(state().world), largest_tag_(state().largest_tag) {
  if (state().ended) refuse_finalized();
}

std::string error_text(int code) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return text.data();
}

void check(int code, const char* action) {
  if (code != MPI_SUCCESS) throw std::runtime_error(action + (" failed: " + error_text(code)));
}

}  // namespace cgx::transport::mpi
