// All groups share one communicator, since making another blocks, cannot be aborted, and can deadlock when
// threads make several at once. Tags keep the groups apart instead: each process sets aside a range of tags
// for what it receives in a group, and greets the other members with the first of them.

#include <atomic>
#include <map>
#include <utility>

#include "base/hash.h"
#include "base/record.h"
#include "base/variables.h"
#include "ops/transport/mpi/messages.h"

namespace cgx::transport::mpi {
namespace {

// Where a member receives in a group.
struct Inbox {
  int rank;  // in the world
  int first_tag;
};

struct Greeting {
  std::uint64_t group = 0;  // a hash of its name and members
  int first_tag = 0;

  auto fields() { return std::tie(group, first_tag); }
};

// The tags of this process and the greetings that it has received. An Access guards it.
class Tags {
 public:
  static Tags& of(const Access& /*held*/) {
    static auto* const instance = new Tags;
    return *instance;
  }

  // Tags are never used again, so a late message of an ended group reaches no other.
  int reserve_tags(const Access& access) {
    if (next_tag_ > access.largest_tag() - Transport::kChannels) {
      throw Refusal("MPI has no tags left after ", next_tag_ / Transport::kChannels,
                    " groups. Reuse process groups instead of making new ones.");
    }
    return std::exchange(next_tag_, next_tag_ + Transport::kChannels);
  }

  // Greetings for other groups are kept for the threads that connect those.
  std::optional<int> first_tag_of(const Access& access, int rank, std::uint64_t group) {
    while (const auto text = try_receive_text(access, rank, kGreetingTag)) {
      const auto greeting = from_record<Greeting>(*text);
      greetings_.emplace(std::pair(rank, greeting.group), greeting.first_tag);
    }
    const auto [oldest, end] = greetings_.equal_range({rank, group});
    if (oldest == end) return std::nullopt;
    return greetings_.extract(oldest).mapped();
  }

 private:
  int next_tag_ = Transport::kChannels;
  std::multimap<std::pair<int, std::uint64_t>, int> greetings_;
};

std::vector<Inbox> greet(const MpiGroup& group, int first_tag, const Waiter& waiter) {
  const std::uint64_t identity = hash_of(group.name, hash_of(to_record(group.members)));
  std::vector<int> others = group.members;
  std::erase(others, group.rank);
  send_text(others, kGreetingTag, to_record(Greeting{identity, first_tag}), waiter);

  std::vector<Inbox> members;
  for (const int rank : group.members) {
    std::optional<int> tag = first_tag;
    const auto has_greeted = [&] {
      const Access access;
      tag = Tags::of(access).first_tag_of(access, rank, identity);
      return tag.has_value();
    };
    if (rank != group.rank) {
      waiter.wait(has_greeted,
                  [&] { return concat("rank ", rank, " to join group '", group.name, "' over MPI"); });
    }
    members.push_back({rank, *tag});
  }
  return members;
}

class MpiChannel final : public Channel {
 public:
  MpiChannel(const std::vector<Inbox>& members, int first_tag, int number, const Waiter& waiter)
      : members_(members), first_tag_(first_tag), number_(number), waiter_(waiter) {}

  void expect(std::span<const Message> incoming) override {
    expected_.assign(incoming.begin(), incoming.end());
    const Access access;
    for (const Message& message : incoming)
      incoming_.start(access, members_.at(message.peer).rank, first_tag_ + number_, message.data,
                      message.size);
  }

  void send(std::span<const Message> outgoing) override {
    const Access access;
    for (const Message& message : outgoing) {
      const Inbox& peer = members_.at(message.peer);
      outgoing_.start(access, peer.rank, peer.first_tag + number_, message.data, message.size);
    }
  }

  std::span<const Message> receive() override {
    incoming_.finish(waiter_);
    return expected_;
  }

  void release() override {}

  void flush() override { outgoing_.finish(waiter_); }

 private:
  const std::vector<Inbox>& members_;
  const int first_tag_;
  const int number_;
  const Waiter& waiter_;
  std::vector<Message> expected_;
  PendingMessages incoming_{PendingMessages::kIncoming};
  PendingMessages outgoing_{PendingMessages::kOutgoing};
};

class MpiTransport final : public Transport {
 public:
  MpiTransport(std::vector<Inbox> members, int first_tag, Duration timeout)
      : members_(std::move(members)), first_tag_(first_tag), waiter_{timeout, [this] {
                                                                       return aborted_.load();
                                                                     }} {}

  std::unique_ptr<Channel> open(int number) override {
    if (number < 0 || number >= kChannels) throw std::out_of_range("no channel " + std::to_string(number));
    return std::make_unique<MpiChannel>(members_, first_tag_, number, waiter_);
  }

  void abort() noexcept override { aborted_ = true; }

 private:
  const std::vector<Inbox> members_;
  const int first_tag_;
  std::atomic<bool> aborted_ = false;
  const Waiter waiter_;
};

void check_members(const MpiGroup& group) {
  const auto in_world = [&](int rank) { return rank >= 0 && rank < group.world_size; };
  if (!std::all_of(group.members.begin(), group.members.end(), in_world) ||
      std::count(group.members.begin(), group.members.end(), group.rank) != 1) {
    throw Refusal("the members of group '", group.name, "' must be ranks below ", group.world_size,
                  " and include rank ", group.rank);
  }
}

int reserve_tags() {
  const Access access;
  return Tags::of(access).reserve_tags(access);
}

}  // namespace

std::unique_ptr<Transport> connect(const MpiGroup& group) {
  check_members(group);
  const Waiter waiter{group.timeout, group.cancelled};
  start(group.rank, group.world_size, waiter);
  const int first_tag = reserve_tags();
  return std::make_unique<MpiTransport>(greet(group, first_tag, waiter), first_tag, group.timeout);
}

}  // namespace cgx::transport::mpi
