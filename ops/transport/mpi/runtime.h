#pragma once

#include <mpi.h>

#include <functional>
#include <mutex>
#include <string>

#include "base/deadline.h"
#include "base/text.h"
#include "ops/transport/mpi/mpi.h"

// MPI's life in this process.
//
// If the program started MPI (through mpi4py, say), it also ends it. Otherwise MPI is started here, and ended
// at a successful exit. After a failure it is left unfinished, which tells the launcher to stop the other
// ranks.
namespace cgx::transport::mpi {

// Waits by polling. MPI's own waits spin, and cannot be interrupted.
struct Waiter {
  Duration timeout;
  std::function<bool()> cancelled = {};

  // Returns when `is_done()`. If it gives up, the error names `awaited()`.
  template <typename Condition, typename Awaited>
  void wait(const Condition& is_done, const Awaited& awaited) const {
    const auto is_done_or_cancelled = [&] {
      if (cancelled && cancelled()) throw std::runtime_error("the MPI transport was aborted");
      return is_done();
    };
    if (poll_until(Deadline(timeout), is_done_or_cancelled,
                   {.divisor = 64, .shortest = {}, .longest = Duration(1)}))
      return;
    throw std::runtime_error(
        concat("timed out after ", describe_duration(timeout), " waiting for ", awaited()));
  }
};

// See Mpi. The second is in group.cpp.
void start(int rank, int world_size, const Waiter& waiter);
std::unique_ptr<Transport> connect(const MpiGroup& group);

// Keeps MPI from being finalized while it lives, and throws if that has happened. Every call into MPI after
// `start` needs one, and must not block.
class Access {
 public:
  Access();

  // A private communicator of all the processes, so our messages never meet the program's.
  MPI_Comm world() const { return world_; }
  int largest_tag() const { return largest_tag_; }

 private:
  std::unique_lock<std::mutex> lock_;
  MPI_Comm world_;
  int largest_tag_;
};

// Throws, unless `code` is MPI_SUCCESS.
void check(int code, const char* action);

std::string error_text(int code);

}  // namespace cgx::transport::mpi
