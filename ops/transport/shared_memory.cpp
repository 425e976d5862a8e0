#include "ops/transport/shared_memory.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <system_error>

namespace cgx::transport {

// Zero bytes are a valid start for both of these.
struct alignas(64) SharedMemory::Doorbell {
  std::atomic<std::uint32_t> rings;
  std::atomic<std::uint32_t> asleep;
};

struct SharedMemory::Mailbox {
  std::atomic<std::uint32_t> posted;  // both count messages
  std::atomic<std::uint32_t> released;
  std::uint64_t offset;  // of the latest, in the sender's outbox
};

namespace {

// About what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpinTime{50};

std::size_t whole_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

void futex(std::atomic<std::uint32_t>& word, int operation, std::uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

void exchange(Channel& channel, const std::vector<Message>& incoming, const std::vector<Message>& outgoing) {
  channel.expect(incoming);
  channel.send(outgoing);
  channel.receive();
  channel.release();
  channel.flush();
}

}  // namespace

class SharedMemory::SharedChannel final : public Channel {
 public:
  SharedChannel(const SharedMemory& memory, int number) : memory_(memory), number_(number) {}

  void expect(std::span<const Message> incoming) override {
    incoming_.assign(incoming.begin(), incoming.end());
  }

  void send(std::span<const Message> outgoing) override {
    for (const Message& message : outgoing) {
      const int receiver = memory_.member_of(message.peer);
      Mailbox& mailbox = memory_.mailbox(number_, memory_.member_, receiver);
      mailbox.offset = checked(message.data - memory_.outbox(), message);
      ++mailbox.posted;
      memory_.ring(receiver);
      unreleased_.push_back(&mailbox);
    }
  }

  std::span<const Message> receive() override {
    for (Message& message : incoming_) {
      const int sender = memory_.member_of(message.peer);
      const Mailbox& mailbox = memory_.mailbox(number_, sender, memory_.member_);
      memory_.wait_for(mailbox.posted, mailbox.released + 1);
      message.data = memory_.outbox_of(sender) + checked(mailbox.offset, message);
    }
    return incoming_;
  }

  void release() override {
    for (const Message& message : incoming_) {
      const int sender = memory_.member_of(message.peer);
      ++memory_.mailbox(number_, sender, memory_.member_).released;
      memory_.ring(sender);
    }
  }

  void flush() override {
    for (const Mailbox* mailbox : unreleased_) memory_.wait_for(mailbox->released, mailbox->posted);
    unreleased_.clear();
  }

 private:
  std::uint64_t checked(std::uint64_t offset, const Message& message) const {
    const std::size_t limit = memory_.options_.outbox_bytes;
    if (offset <= limit && message.size <= limit - offset) return offset;
    throw std::runtime_error("a message in shared memory lies outside its sender's outbox");
  }

  const SharedMemory& memory_;
  const int number_;
  std::vector<Message> incoming_;
  std::vector<const Mailbox*> unreleased_;
};

SharedMemory::SharedMemory(Options options, Channel& bootstrap)
    : options_(std::move(options)),
      member_(member_of(options_.rank)),
      header_bytes_(whole_pages(sizeof(Doorbell) + kChannels * options_.ranks.size() * sizeof(Mailbox))),
      region_bytes_(header_bytes_ + whole_pages(options_.outbox_bytes)) {
  const bool is_first = member_ == 0;
  const auto socket_of = [this](int rank) { return options_.name + "-" + std::to_string(rank); };
  Descriptor file;
  Descriptor socket;
  take_step(bootstrap, [&] {
    if (is_first) {
      file = Descriptor(memfd_create(options_.name.c_str(), MFD_CLOEXEC));
    } else {
      socket = expect_file(socket_of(options_.rank));
    }
  });
  take_step(bootstrap, [&] {
    if (!is_first) return;
    for (const int rank : std::span(options_.ranks).subspan(1)) send_file(file, socket_of(rank));
  });
  take_step(bootstrap, [&] {
    if (!is_first) file = receive_file(socket);
    map(file);
  });
}

void SharedMemory::map(const Descriptor& file) {
  // Reserving the pages now turns a lack of memory into an error here, instead of SIGBUS later.
  int error = EINTR;
  while (error == EINTR) {
    error = posix_fallocate(file.number(), static_cast<off_t>(member_ * region_bytes_),
                            static_cast<off_t>(region_bytes_));
  }
  if (error != 0) throw std::system_error(error, std::generic_category());
  const std::size_t bytes = region_bytes_ * options_.ranks.size();
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
  if (address == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  mapping_.reset(static_cast<std::byte*>(address), [bytes](std::byte* start) { munmap(start, bytes); });
}

void SharedMemory::take_step(Channel& bootstrap, const std::function<void()>& step) const {
  std::vector<int> errors(options_.ranks.size(), 0);
  try {
    step();
  } catch (const std::system_error& failure) {
    errors[member_] = failure.code().value();
  }

  // The first rank hears every rank's errno, and tells them all the outcome.
  const auto message = [](int rank, int& error) {
    return Message{rank, reinterpret_cast<std::byte*>(&error), sizeof error};
  };
  int outcome = 0;
  if (member_ == 0) {
    std::vector<Message> reports;
    std::vector<Message> answers;
    for (std::size_t member = 1; member < errors.size(); ++member) {
      reports.push_back(message(options_.ranks[member], errors[member]));
      answers.push_back(message(options_.ranks[member], outcome));
    }
    exchange(bootstrap, reports, {});
    outcome = std::ranges::max(errors);
    exchange(bootstrap, {}, answers);
  } else {
    exchange(bootstrap, {}, {message(options_.ranks[0], errors[member_])});
    exchange(bootstrap, {message(options_.ranks[0], outcome)}, {});
  }

  if (outcome == 0) return;
  if (outcome == ECONNREFUSED) throw Unavailable("they are in different network namespaces");
  const std::size_t mebibytes = (region_bytes_ * options_.ranks.size() >> 20) + 1;
  throw Unavailable("they cannot get " + std::to_string(mebibytes) + " MiB of it (" +
                    std::generic_category().message(outcome) + ")");
}

std::unique_ptr<Channel> SharedMemory::open(int number) {
  return std::make_unique<SharedChannel>(*this, number);
}

void SharedMemory::abort() noexcept {
  aborted_ = true;
  ring(member_);
}

int SharedMemory::member_of(int rank) const {
  return static_cast<int>(std::ranges::find(options_.ranks, rank) - options_.ranks.begin());
}

std::byte* SharedMemory::outbox_of(int member) const {
  return mapping_.get() + member * region_bytes_ + header_bytes_;
}

SharedMemory::Doorbell& SharedMemory::doorbell_of(int member) const {
  return *reinterpret_cast<Doorbell*>(mapping_.get() + member * region_bytes_);
}

SharedMemory::Mailbox& SharedMemory::mailbox(int channel, int sender, int receiver) const {
  return reinterpret_cast<Mailbox*>(&doorbell_of(receiver) + 1)[sender * kChannels + channel];
}

void SharedMemory::ring(int member) const {
  Doorbell& doorbell = doorbell_of(member);
  ++doorbell.rings;
  if (doorbell.asleep != 0) futex(doorbell.rings, FUTEX_WAKE, 1);
}

void SharedMemory::wait_for(const std::atomic<std::uint32_t>& counter, std::uint32_t value) const {
  if (options_.may_spin && counter != value) {
    const auto end = std::chrono::steady_clock::now() + kSpinTime;
    while (counter != value && std::chrono::steady_clock::now() < end) continue;
  }
  Doorbell& doorbell = doorbell_of(member_);
  while (true) {
    const std::uint32_t rings = doorbell.rings;
    if (aborted_) throw std::runtime_error("the shared-memory transport was aborted");
    if (counter == value) return;
    doorbell.asleep = 1;
    futex(doorbell.rings, FUTEX_WAIT, rings);
    doorbell.asleep = 0;
  }
}

}  // namespace cgx::transport
