#include "ops/transport/mpi/messages.h"

#include <memory>

namespace cgx::transport::mpi {
namespace {

// MPI counts in ints. Fragments with one tag arrive in the order sent.
constexpr std::size_t kLargestFragment = std::size_t{1} << 30;

}  // namespace

PendingMessages::~PendingMessages() {
  if (pending_.empty()) return;
  try {
    const Access access;
    for (Fragment& fragment : pending_) {
      if (fragment.request != MPI_REQUEST_NULL && incoming_) MPI_Cancel(&fragment.request);
      if (fragment.request != MPI_REQUEST_NULL) MPI_Request_free(&fragment.request);
    }
  } catch (const std::runtime_error&) {
    return;  // MPI has ended, and the requests with it
  }
}

void PendingMessages::start(const Access& access, int rank, int tag, void* data, std::size_t size) {
  for (std::size_t offset = 0; offset < size; offset += kLargestFragment) {
    Fragment fragment{MPI_REQUEST_NULL, rank, static_cast<int>(std::min(kLargestFragment, size - offset))};
    const auto call = [&](auto function) {
      return function(static_cast<std::byte*>(data) + offset, fragment.size, MPI_BYTE, rank, tag,
                      access.world(), &fragment.request);
    };
    check(incoming_ ? call(MPI_Irecv) : call(MPI_Isend), incoming_ ? "MPI_Irecv" : "MPI_Isend");
    pending_.push_back(fragment);
  }
}

bool PendingMessages::has_finished(Fragment& fragment) const {
  int finished = 0;
  MPI_Status status;
  if (const int code = MPI_Test(&fragment.request, &finished, &status); code != MPI_SUCCESS) {
    throw std::runtime_error("an MPI message " + std::string(incoming_ ? "from" : "to") + " rank " +
                             std::to_string(fragment.rank) + " failed: " + error_text(code));
  }
  if (finished == 0) return false;
  int size = fragment.size;
  if (incoming_) MPI_Get_count(&status, MPI_BYTE, &size);
  if (size != fragment.size) {
    throw std::runtime_error("rank " + std::to_string(fragment.rank) + " sent " + std::to_string(size) +
                             " bytes over MPI where " + std::to_string(fragment.size) + " were expected");
  }
  return true;
}

void PendingMessages::finish(const Waiter& waiter) {
  // Testing one request advances them all.
  const auto all_finished = [&] {
    const Access access;
    while (!pending_.empty() && has_finished(pending_.back())) pending_.pop_back();
    return pending_.empty();
  };
  waiter.wait(all_finished, [&] {
    return "rank " + std::to_string(pending_.back().rank) + (incoming_ ? " to send" : " to receive") +
           " over MPI";
  });
}

void send_text(std::span<const int> ranks, int tag, const std::string& text, const Waiter& waiter) {
  // With its terminator, so that an empty text is a message too.
  auto copy = std::make_unique<std::string>(text + '\0');
  PendingMessages messages(PendingMessages::kOutgoing);
  try {
    for (const int rank : ranks) messages.start(Access(), rank, tag, copy->data(), copy->size());
    messages.finish(waiter);
  } catch (...) {
    [[maybe_unused]] const std::string* still_read_by_mpi = copy.release();
    throw;
  }
}

std::optional<std::string> try_receive_text(const Access& access, int rank, int tag) {
  int arrived = 0;
  MPI_Status status;
  check(MPI_Iprobe(rank, tag, access.world(), &arrived, &status), "MPI_Iprobe");
  if (arrived == 0) return std::nullopt;
  int size = 0;
  MPI_Get_count(&status, MPI_BYTE, &size);
  std::string text(size, '\0');
  check(MPI_Recv(text.data(), size, MPI_BYTE, rank, tag, access.world(), MPI_STATUS_IGNORE), "MPI_Recv");
  text.pop_back();
  return text;
}

}  // namespace cgx::transport::mpi
