#pragma once

#include <ucontext.h>

#include <functional>
#include <map>
#include <random>

#include "strategy/step/team.h"

namespace cgx::strategy {

// Runs ranks as fibers of one thread. A seed chooses who goes on after each exchange, so an order can be
// repeated, and a deadlock is seen at once.
class FakeJob {
 public:
  struct Broken : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  class Member final : public Team {
   public:
    Member(FakeJob& job, int own) : job_(job), rank_(own) {}

    int rank() const override { return rank_; }
    std::vector<int> lost_ranks() const override { return lost; }
    int size() const override { return static_cast<int>(job_.host_of_.size()); }
    ExchangePtr exchange(Scope scope, const std::string& place, Blob record) override;
    // Stands for an all-reduce.
    double sum(Scope scope, double value);

    std::vector<int> lost;  // as far as this rank knows
    int round_trips = 0;    // waits for records that may not have come with the last sum
    int waits_for_world = 0;
    std::map<std::string, int> unread;  // exchanges, by place

   private:
    class Posted;

    FakeJob& job_;
    const int rank_;
    std::map<Scope, std::size_t> sent_;
    std::map<Scope, std::size_t> summed_;  // the exchanges up to the last sum
  };
  using Program = std::function<void(const std::shared_ptr<Member>&)>;

  FakeJob(std::vector<int> host_of, unsigned seed) : host_of_(std::move(host_of)), random_(seed) {}

  // Returns what each rank has thrown, or "". A rank that throws breaks the job: the others may then lose
  // even the records that have been sent. Fails the test on a deadlock, or if the ranks' places differ.
  std::vector<std::string> run(const Program& program);

 private:
  struct Round {
    std::string place;
    Team::Replies replies;
    std::size_t count = 0;

    bool is_whole() const { return count == replies.size(); }
  };

  struct Fiber {
    ucontext_t context{};
    const Round* awaited = nullptr;
    bool has_ended = false;
  };

  static void enter();
  void pause(const Round* awaited);

  const std::vector<int> host_of_;
  std::mt19937 random_;
  std::map<std::pair<int, std::size_t>, Round> rounds_;  // by host, or -1 for the world, and number
  bool is_broken_ = false;

  const Program* program_ = nullptr;
  std::vector<std::string> errors_;
  std::vector<Fiber> fibers_;
  int running_ = 0;
  ucontext_t scheduler_{};
  std::pair<const void*, std::size_t> schedulers_stack_;
};

}  // namespace cgx::strategy
