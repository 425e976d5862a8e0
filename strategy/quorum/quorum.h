#pragma once

#include <condition_variable>

#include "strategy/quorum/door.h"
#include "strategy/quorum/election.h"

namespace cgx::strategy {

// One process's part in a fit with min_ranks: who trains, who may go on after a loss, and who wants to
// return.
//
// There is no server. The members know each other's doors, and elect each generation among themselves. A
// process that has come back knows only the launch, so it calls at rank 0's door, and the first member keeps
// calling at the doors of the empty seats. Either call gives it the generation and the greeting.
//
// The methods are for one thread, apart from `confirm_seat`.
class Quorum final : private Network {
 public:
  struct Options {
    std::string job;  // equal on the processes of one fit
    int rank = 0;
    int ranks = 1;
    std::int64_t min_ranks = 1;
    std::string main_host;
    int main_port = 0;
    Duration liveness_timeout{};
  };

  // Throws if the launch has too few ranks, or the rank's door is taken.
  explicit Quorum(Options options);

  std::int64_t process() const { return voter_.view().seat.process; }

  // Whether the fit has begun without this process.
  bool is_late(Duration patience) const;

  // For the processes that begin it. The greeting is what one that returns needs in order to set up.
  void begin(const std::vector<std::string>& addresses, const std::vector<std::int64_t>& processes,
             Blob greeting);
  Blob greeting() const;

  // For a late one that has set up. Throws if the members are gone.
  enum class Admission : std::uint8_t { kWaiting, kSeated, kOver };
  Admission ask_for_seat(Duration patience);

  // `on_knock` runs on another thread of the first member, again and again while a process waits for its
  // seat.
  void watch_door(std::function<void()> on_knock);

  // Moves on to the next generation. `lost` are ranks in the process group of the one that is ending. Throws
  // if too few are left to go on. Returns false if the others go on without this process.
  bool regroup(const std::vector<int>& lost, bool admits);

  // Of the generation that this process is in.
  std::int64_t generation() const { return current_.number; }
  std::vector<int> members() const { return current_.members(); }

  // Until its process group is made: the store to meet at, once it is served, and why they never will.
  void serve_store(int port);
  std::optional<Endpoint> find_store();
  std::optional<std::string> find_obstacle();

  // Says what has changed since the last call, for a generation that has begun to train.
  std::string settle(const std::vector<std::string>& hosts_of_members);

  // Throws if the others have gone on without this process, as while it was frozen.
  void confirm_seat();

  void leave();
  void finish();

 private:
  std::vector<View> ask(const std::vector<Call>& calls, const Request& request) override;
  void give_way() override;

  std::vector<View> deliver(std::vector<Knock>& knocks, const Request& request, bool greets);
  std::vector<View> tell(const std::vector<Endpoint>& doors, bool greets = false);
  std::optional<std::string> answer(std::string_view bytes);
  void note(const View& other, Blob greeting);
  std::vector<Endpoint> doors_of_main_host() const;
  void call_at_empty_seats(const View& own);
  void call_members(const View& own);
  void keep_calling(const std::stop_token& stop);

  const Options options_;
  Voter voter_;
  Generation current_;
  Generation settled_;
  int attempts_ = 0;  // since then
  std::vector<std::string> hosts_;
  std::vector<int> suspects_;  // from `find_obstacle`
  Deadline neighbours_silence_{{}};

  mutable std::mutex mutex_;
  std::condition_variable_any never_;
  Blob greeting_;
  std::function<void()> on_knock_;
  Deadline members_silence_{{}};

  std::optional<Door> door_;
  std::jthread caller_;
};

// Empty, unless the launcher ends the other processes when it loses one.
std::string why_not_to_regroup(const std::string& launcher);

}  // namespace cgx::strategy
