#include "ops/transport/mpi/runtime.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <vector>

#include "base/thread.h"
#include "base/variables.h"

namespace cgx::transport::mpi {
namespace {

#ifdef OPEN_MPI
constexpr bool kOpenMpi = true;
#else
constexpr bool kOpenMpi = false;
#endif

struct Runtime {
  // MPI_Init blocks beyond any deadline, and the thread that starts MPI must be the one that ends it.
  AbandonableThread thread;
  std::exception_ptr error;  // of the start, once the thread is done with that
  pid_t owner = 0;           // set if we started MPI, and not the program

  std::mutex starting;
  int rank = 0;
  int world_size = 0;  // 0 until the start has begun

  std::mutex access;
  bool ended = false;
  MPI_Comm world = MPI_COMM_NULL;
  int largest_tag = 0;
};

// Never destroyed: other threads may outlive the static destructors.
Runtime& runtime() {
  static auto* const instance = new Runtime;
  return *instance;
}

bool ask(int (*question)(int*)) {
  int answer = 0;
  question(&answer);
  return answer != 0;
}

void end_access() {
  const std::lock_guard lock(runtime().access);
  runtime().ended = true;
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
  if (getpid() != runtime().owner) return;  // a forked child
  end_access();
  if (status != 0 || !runtime().thread.wait({})) return;
  runtime().thread.run([] {
    if (!ask(MPI_Finalized)) MPI_Finalize();
  });
}

void initialize() {
  // By default Open MPI's MPI_Finalize waits for all ranks. One that left early would then hang, and with it
  // the others, which would never see it go.
  setenv("OMPI_MCA_async_mpi_finalize", "1", /*replace=*/0);
  int provided = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
  runtime().owner = getpid();
  on_exit(finalize_at_exit, nullptr);
}

void check_world_size(std::int64_t mpi_size, int world_size) {
  if (mpi_size == world_size) return;
  throw Refusal("MPI's world is not torch's: its size is ", mpi_size, " and torch's is ", world_size,
                ". Let the MPI launcher start every rank itself, without torchrun or a self-launch in "
                "between, or do not ask for the MPI transport.");
}

// MPI_Init cannot be asked instead: it would make a world of one process, or end this one.
void check_launcher(int world_size) {
  const Variables variables;
  if (!variables.has("PMIX_RANK") && !variables.has(kOpenMpi ? "OMPI_COMM_WORLD_RANK" : "PMI_RANK")) {
    const char* seen = variables.has("SLURM_STEP_ID") ? "this Slurm step was started without PMIx"
                       : variables.has("PMI_RANK") ? "this process was started by the launcher of another MPI"
                                                   : "this process was not started by an MPI launcher";
    throw Refusal("MPI cannot reach the other ranks: ", seen, ". Start the job with ",
                  kOpenMpi ? "Open MPI's " : "",
                  "mpirun or with srun --mpi=pmix, or do not ask for the MPI transport.");
  }
  // Under mpirun, Slurm's variables describe mpirun's daemons, so they come last.
  const auto size =
      variables.count(variables.first_of({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}));
  check_world_size(size.value_or(world_size), world_size);
}

void check_threads_and_size(int world_size) {
  int level = 0;
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_MULTIPLE) {
    throw Refusal(
        "MPI runs at thread level ", level,
        ", but lightning-cgx calls it from its own threads and needs MPI_THREAD_MULTIPLE. If the "
        "program starts MPI, ask for that level (mpi4py.rc.thread_level = 'multiple', its default).");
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
  Waiter{Duration::max()}.wait(finished, [&] { return action; });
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
  throw Refusal("MPI's world is not torch's: MPI's rank ", mpi_rank, " is torch's rank ", rank,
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
  const std::lock_guard lock(runtime().access);
  runtime().world = world;
  runtime().largest_tag = *largest_tag;
}

[[noreturn]] void refuse_finalized() {
  throw std::runtime_error("MPI has been finalized. Finalize it only after the last use of lightning-cgx.");
}

void start_once(int rank, int world_size) {
  const std::lock_guard lock(runtime().starting);
  if (ask(MPI_Finalized)) refuse_finalized();
  if (runtime().world_size == 0) {
    if (ask(MPI_Initialized)) {
      check_threads_and_size(world_size);
    } else {
      check_launcher(world_size);
    }
    runtime().rank = rank;
    runtime().world_size = world_size;
    runtime().thread.start([=] {
      try {
        if (!ask(MPI_Initialized)) initialize();
        join_world(rank, world_size);
      } catch (...) {
        runtime().error = std::current_exception();
      }
    });
  }
  check_world_size(runtime().world_size, world_size);
  if (rank != runtime().rank) refuse_rank(runtime().rank, rank);
}

}  // namespace

void start(int rank, int world_size, const Waiter& waiter) {
  start_once(rank, world_size);
  waiter.wait([] { return runtime().thread.wait({}); },
              [&] {
                return concat("MPI to start. All ", world_size,
                              " processes must start it, also those outside a group that uses it.");
              });
  if (runtime().error) std::rethrow_exception(runtime().error);
}

Access::Access() : lock_(runtime().access), world_(runtime().world), largest_tag_(runtime().largest_tag) {
  if (runtime().ended) refuse_finalized();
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
