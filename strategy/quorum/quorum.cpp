#include "strategy/quorum/quorum.h"

#include <algorithm>
#include <array>
#include <random>
#include <system_error>

namespace cgx::strategy {
namespace {

constexpr Duration kMoment{200};
constexpr Backoff kBriskly{.longest = Duration(5)};

// What travels between doors. The greeting is left out where it is known.
struct Letter {
  Request request;
  Blob greeting;

  auto fields() { return std::tie(request, greeting); }
};

View first_view(const Quorum::Options& options) {
  std::random_device device;
  const std::int64_t process = std::uniform_int_distribution<std::int64_t>(1)(device);
  return {options.job,
          options.rank,
          {{"", port_of_door(options.main_port, options.rank, options.ranks)}, process}};
}

}  // namespace

Quorum::Quorum(Options options) : options_(std::move(options)), voter_(first_view(options_), options_.ranks) {
  if (options_.min_ranks > options_.ranks) {
    throw std::invalid_argument(concat("min_ranks is ", options_.min_ranks, ", but the job has only ",
                                       count_of(options_.ranks, "rank"), ". Lower it, or start more"));
  }
  const int port = voter_.view().seat.door.port;
  try {
    door_.emplace(port, std::bind_front(&Quorum::answer, this));
  } catch (const std::system_error& error) {
    throw std::runtime_error(concat("cgx: min_ranks needs port ", port, " for rank ", options_.rank, " (",
                                    error.what(),
                                    "). If an earlier process of that rank is still there, end it. ",
                                    "Otherwise choose another MASTER_PORT, from which that port follows"));
  }
  if (options_.rank > 0) tell(doors_of_main_host());
  caller_ = std::jthread([this](const std::stop_token& stop) { keep_calling(stop); });
}

bool Quorum::is_late(Duration patience) const {
  return poll_until(Deadline(patience), [this] { return !greeting().empty(); });
}

void Quorum::begin(const std::vector<std::string>& addresses, const std::vector<std::int64_t>& processes,
                   Blob greeting) {
  Generation first{0};
  for (int rank = 0; rank < options_.ranks; ++rank) {
    first.seats.push_back(
        {{addresses.at(rank), port_of_door(options_.main_port, rank, options_.ranks)}, processes.at(rank)});
  }
  {
    const std::scoped_lock lock(mutex_);
    greeting_ = std::move(greeting);
  }
  voter_.adopt(first);
  current_ = std::move(first);
}

Blob Quorum::greeting() const {
  const std::scoped_lock lock(mutex_);
  return greeting_;
}

Quorum::Admission Quorum::ask_for_seat(Duration patience) {
  voter_.change([this](View& own) {
    own.is_ready = !own.is_member();
    if (own.is_ready) settled_ = own.generation;
  });
  poll_until(
      Deadline(patience), [this] { return voter_.view().is_member(); }, kBriskly);
  const View own = voter_.view();
  if (own.is_member()) {
    current_ = own.generation;
    neighbours_silence_ = Deadline(options_.liveness_timeout);
    return Admission::kSeated;
  }
  if (own.is_over) return Admission::kOver;
  const std::scoped_lock lock(mutex_);
  if (!members_silence_.has_passed()) return Admission::kWaiting;
  throw std::runtime_error(concat("cgx: rank ", own.rank,
                                  " cannot return, as no rank of the fit has answered for ",
                                  describe_duration(members_silence_.timeout()), ". Look at their logs"));
}

void Quorum::watch_door(std::function<void()> on_knock) {
  const std::scoped_lock lock(mutex_);
  on_knock_ = std::move(on_knock);
}

bool Quorum::regroup(const std::vector<int>& lost, bool admits) {
  watch_door(nullptr);
  // More than there are ranks to lose, so the members must be failing to connect.
  if (++attempts_ > options_.ranks + 2)
    throw NoQuorum(concat(attempts_ - 1, " attempts to regroup have failed"));
  Election election{current_.number, std::exchange(suspects_, {}), admits};
  const std::vector<int> before = members();
  for (const int member : lost) election.suspects.push_back(before.at(member));
  door_->catch_up();
  const Generation ending = std::exchange(current_, elect(voter_, *this, election));
  neighbours_silence_ = Deadline(options_.liveness_timeout);
  const View own = voter_.view();
  const bool is_seated = current_.holds(own.rank, own.seat.process);
  if (!is_seated && !own.is_leaving) return false;
  const auto stays = [&](int rank) { return current_.holds(rank, ending.seats[rank].process); };
  const auto left = std::ranges::any_of(before, stays) ? std::ssize(members()) : 0;
  if (left >= options_.min_ranks) return is_seated;
  throw NoQuorum(
      concat(left, left == 1 ? " rank is" : " ranks are", " left, and min_ranks is ", options_.min_ranks));
}

void Quorum::serve_store(int port) {
  voter_.change([&](View& own) { own.store_port = own.generation.number == current_.number ? port : 0; });
}

std::optional<Endpoint> Quorum::find_store() {
  const Endpoint& door = current_.seats[members().at(0)].door;
  for (const View& first : tell({door})) {
    if (first.generation.number == current_.number && first.store_port != 0)
      return Endpoint{door.address, first.store_port};
  }
  return std::nullopt;
}

// Each member watches the next. One that finds it lost begins an election, and so tells all.
std::optional<std::string> Quorum::find_obstacle() {
  const std::vector<int> ranks = members();
  const auto after = std::ranges::upper_bound(ranks, options_.rank);
  const int next = after == ranks.end() ? ranks.at(0) : *after;
  std::vector<Knock> knocks = {{current_.seats[next].door, kMoment}};
  const std::vector<View> answers = deliver(knocks, {.sender = voter_.view()}, false);
  const View own = voter_.view();
  if (own.generation.number != current_.number || own.promised != 0) return "another rank has been lost";
  if (!answers.empty() && current_.holds(next, answers[0].seat.process)) {
    neighbours_silence_ = Deadline(options_.liveness_timeout);
  } else if (knocks[0].has_ended || neighbours_silence_.has_passed()) {
    suspects_ = {next};
    return concat("rank ", next, " has been lost");
  }
  return std::nullopt;
}

std::string Quorum::settle(const std::vector<std::string>& hosts_of_members) {
  attempts_ = 0;
  hosts_.resize(options_.ranks, "away");
  const std::vector<int> ranks = members();
  for (std::size_t member = 0; member < ranks.size(); ++member)
    hosts_[ranks[member]] = hosts_of_members.at(member);
  return describe_change(std::exchange(settled_, current_), current_, hosts_);
}

void Quorum::confirm_seat() {
  door_->catch_up();
  const View own = voter_.view();
  if (own.is_member() || own.is_leaving) return;
  throw std::runtime_error(concat("cgx: the others have gone on without rank ", own.rank,
                                  ", which was frozen or cut off. Start it again, and it will return"));
}

void Quorum::leave() {
  voter_.change([](View& own) { own.is_leaving = true; });
}

void Quorum::finish() {
  voter_.change([](View& own) { own.is_over = true; });
  if (members().at(0) == options_.rank) call_at_empty_seats(voter_.view());
}

std::vector<View> Quorum::ask(const std::vector<Call>& calls, const Request& request) {
  std::vector<Knock> knocks;
  knocks.reserve(calls.size());
  for (const Call& call : calls)
    knocks.push_back({call.door, call.is_awaited ? options_.liveness_timeout : kMoment});
  return deliver(knocks, request, false);
}

void Quorum::give_way() {
  poll_until(
      Deadline(2 * kMoment), [this] { return voter_.view().generation.number > current_.number; }, kBriskly);
}

std::vector<View> Quorum::deliver(std::vector<Knock>& knocks, const Request& request, bool greets) {
  knock(knocks, to_record(Letter{request, greets ? greeting() : Blob()}));
  std::vector<View> answers;
  for (const Knock& each : knocks) {
    try {
      if (Letter letter = from_record<Letter>(each.answer); voter_.learn(letter.request.sender)) {
        note(letter.request.sender, std::move(letter.greeting));
        answers.push_back(std::move(letter.request.sender));
      }
    } catch (const MalformedRecord&) {
      continue;  // it is no answer
    }
  }
  return answers;
}

std::vector<View> Quorum::tell(const std::vector<Endpoint>& doors, bool greets) {
  constexpr Duration kPatience = std::chrono::seconds(1);
  std::vector<Knock> knocks;
  knocks.reserve(doors.size());
  for (const Endpoint& door : doors) knocks.push_back({door, kPatience});
  return deliver(knocks, {.sender = voter_.view()}, greets);
}

std::optional<std::string> Quorum::answer(std::string_view bytes) {
  std::optional<Letter> letter = take_record<Letter>(bytes);
  if (!letter) return std::nullopt;
  const std::optional<View> own = voter_.answer(letter->request);
  if (!own) return "";
  note(letter->request.sender, std::move(letter->greeting));
  return to_record(Letter{{.sender = *own}, letter->request.sender.is_member() ? Blob() : greeting()});
}

void Quorum::note(const View& other, Blob greeting) {
  // The others must find their way to this process, which may have come back at another address.
  const View own = voter_.view();
  if (own.seat.door.address.empty() && other.is_member()) {
    const std::string address = route_to(other.generation.seats[other.rank].door.address).value_or("");
    voter_.change([&](View& view) { view.seat.door.address = address; });
  }
  const std::scoped_lock lock(mutex_);
  if (!other.is_training()) return;
  members_silence_ = Deadline(2 * options_.liveness_timeout);
  if (greeting_.empty()) greeting_ = std::move(greeting);
}

std::vector<Endpoint> Quorum::doors_of_main_host() const {
  std::vector<Endpoint> doors;
  for (const std::string& address : resolve(options_.main_host))
    doors.push_back({address, port_of_door(options_.main_port, 0, options_.ranks)});
  return doors;
}

void Quorum::call_at_empty_seats(const View& own) {
  const std::map<int, View> outsiders = voter_.outsiders();
  std::vector<Endpoint> doors =
      own.generation.seats[0].process == 0 ? doors_of_main_host() : std::vector<Endpoint>();
  for (int rank = 0; rank < options_.ranks; ++rank) {
    const Seat& seat = own.generation.seats[rank];
    const bool has_moved = outsiders.contains(rank) && !outsiders.at(rank).seat.door.address.empty();
    const Endpoint& door = (has_moved ? outsiders.at(rank).seat : seat).door;
    if (seat.process == 0 && std::ranges::count(doors, door) == 0) doors.push_back(door);
  }
  if (doors.empty() || std::ranges::none_of(tell(doors, true), &View::is_ready)) return;
  const std::scoped_lock lock(mutex_);
  if (on_knock_) on_knock_();
}

void Quorum::call_members(const View& own) {
  for (const int rank : own.generation.members()) {
    if (rank != own.rank && std::ranges::any_of(tell({own.generation.seats[rank].door}), &View::is_training))
      return;
  }
}

void Quorum::keep_calling(const std::stop_token& stop) {
  const Deadline age(Duration::max());
  while (!stop.stop_requested()) {
    const View own = voter_.view();
    Duration pause = kMoment;
    if (!own.generation.exists()) {
      if (own.rank > 0) tell(doors_of_main_host());
      pause = std::clamp(age.elapsed() / 4, kMoment, 10 * kMoment);  // a large job may be long in starting
    } else if (!own.is_member()) {
      call_members(own);
    } else if (own.generation.members()[0] == own.rank) {
      call_at_empty_seats(own);
    }
    std::unique_lock lock(mutex_);
    never_.wait_for(lock, stop, pause, [] { return false; });
  }
}

std::string why_not_to_regroup(const std::string& launcher) {
  constexpr std::array kStrict = {"torchrun", "openmpi", "mvapich",        "hydra",
                                  "pals",     "ray",     "multiprocessing"};
  if (std::ranges::count(kStrict, launcher) == 0) return "";
  return concat("cgx: min_ranks has no effect, as this launcher (", launcher,
                ") ends all ranks when it loses one. Pass rescue_dir, and have it start the job again");
}

}  // namespace cgx::strategy
