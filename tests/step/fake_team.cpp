#include "tests/step/fake_team.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace cgx::strategy {
namespace {

using Stack = std::pair<const void*, std::size_t>;

std::array<std::array<std::byte, 256 << 10>, 8> stacks;
FakeJob* running_job = nullptr;

// To unwind a stack, AddressSanitizer must know which is in use.
#ifdef __SANITIZE_ADDRESS__
void leave_for(const Stack& stack, void** saved) {
  __sanitizer_start_switch_fiber(saved, stack.first, stack.second);
}

Stack arrive(void* saved) {
  Stack left;
  __sanitizer_finish_switch_fiber(saved, &left.first, &left.second);
  return left;
}
#else
void leave_for(const Stack& /*stack*/, void** /*saved*/) {}

Stack arrive(void* /*saved*/) {
  return {};
}
#endif

void switch_to(const ucontext_t& next, const Stack& its_stack, ucontext_t& own) {
  void* saved = nullptr;
  leave_for(its_stack, &saved);
  swapcontext(&own, &next);
  arrive(saved);
}

}  // namespace

class FakeJob::Member::Posted final : public Exchange {
 public:
  Posted(Member& member, Scope scope, const Round& round)
      : member_(member), scope_(scope), number_(member.sent_[scope]++), round_(round) {}

  bool has_arrived() const override { return round_.is_whole(); }

  Replies wait() override {
    FakeJob& job = member_.job_;
    member_.round_trips += number_ >= member_.summed_[scope_] ? 1 : 0;
    member_.waits_for_world += scope_ == Scope::kWorld ? 1 : 0;
    if (!has_arrived() && !job.is_broken_) job.pause(&round_);
    if (!has_arrived() || (job.is_broken_ && job.random_() % 4 == 0)) throw Broken("the job is broken");
    if (!std::exchange(is_read_, true)) --member_.unread[round_.place];
    return round_.replies;
  }

 private:
  Member& member_;
  const Scope scope_;
  const std::size_t number_;
  const Round& round_;
  bool is_read_ = false;
};

Team::ExchangePtr FakeJob::Member::exchange(Scope scope, const std::string& place, Blob record) {
  const std::vector<int>& hosts = job_.host_of_;
  const int host = scope == Scope::kWorld ? -1 : hosts[rank_];
  const auto is_within = [host](int other) { return host < 0 || other == host; };
  Round& round = job_.rounds_[{host, sent_[scope]}];
  if (round.count++ == 0) {
    round.place = place;
    round.replies.resize(std::ranges::count_if(hosts, is_within));
  }
  EXPECT_EQ(round.place, place) << "on rank " << rank_;
  round.replies[std::count_if(hosts.begin(), hosts.begin() + rank_, is_within)] = std::move(record);
  ++unread[place];
  if (job_.random_() % 4 == 0) job_.pause(nullptr);
  return std::make_shared<Posted>(*this, scope, round);
}

double FakeJob::Member::sum(Scope scope, double value) {
  const ExchangePtr posted = exchange(scope, "in an all-reduce", to_blob(value));
  summed_[scope] = sent_[scope];
  double total = 0;
  for (const double each : read_all<double>(*posted)) total += each;
  return total;
}

std::vector<std::string> FakeJob::run(const Program& program) {
  running_job = this;
  program_ = &program;
  errors_.resize(host_of_.size());
  fibers_.resize(host_of_.size());
  for (std::size_t rank = 0; rank < fibers_.size(); ++rank) {
    ucontext_t& context = fibers_[rank].context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks.at(rank).data();
    context.uc_stack.ss_size = stacks[rank].size();
    makecontext(&context, enter, 0);
  }
  while (!std::ranges::all_of(fibers_, &Fiber::has_ended)) {
    std::vector<int> ready;
    for (int rank = 0; rank < std::ssize(fibers_); ++rank) {
      const Fiber& fiber = fibers_[rank];
      if (!fiber.has_ended && (is_broken_ || fiber.awaited == nullptr || fiber.awaited->is_whole()))
        ready.push_back(rank);
    }
    if (ready.empty()) {
      ADD_FAILURE() << "a deadlock";
      is_broken_ = true;
      continue;
    }
    running_ = ready[random_() % ready.size()];
    switch_to(fibers_[running_].context, {stacks[running_].data(), stacks[running_].size()}, scheduler_);
  }
  for (const auto& [key, round] : rounds_)
    EXPECT_TRUE(is_broken_ || round.is_whole()) << "only some ranks have been " << round.place;
  return errors_;
}

void FakeJob::enter() {
  FakeJob& job = *running_job;
  job.schedulers_stack_ = arrive(nullptr);
  const int rank = job.running_;
  try {
    (*job.program_)(std::make_shared<Member>(job, rank));
  } catch (const std::exception& error) {
    job.errors_[rank] = error.what();
    job.is_broken_ = true;
  }
  job.fibers_[rank].has_ended = true;
  leave_for(job.schedulers_stack_, nullptr);
  setcontext(&job.scheduler_);
}

void FakeJob::pause(const Round* awaited) {
  fibers_[running_].awaited = awaited;
  switch_to(scheduler_, schedulers_stack_, fibers_[running_].context);
}

}  // namespace cgx::strategy
