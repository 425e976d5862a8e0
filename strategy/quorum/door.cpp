#include "strategy/quorum/door.h"

#include <poll.h>

#include <system_error>

#include "base/hash.h"
#include "base/record.h"

namespace cgx::strategy {
namespace {

constexpr int kPollMilliseconds = 100;

// Reads all that has arrived. Returns false once the connection has ended.
bool drain(const Socket& socket, std::string& bytes) {
  while (bytes.size() < record::kLongestRecord) {
    const std::size_t known = bytes.size();
    if (!socket.read(bytes, record::kLongestRecord)) return false;
    if (bytes.size() == known) return true;
  }
  return false;
}

}  // namespace

// Below the ports that Linux gives to connections, and above most that jobs meet at.
int port_of_door(int main_port, int rank, int ranks) {
  constexpr int kFirst = 20'000;
  constexpr int kChoices = 9'000;
  const int first = kFirst + static_cast<int>(hash_of(std::to_string(main_port)) % kChoices);
  return rank + (main_port >= first && main_port < first + ranks ? main_port + 1 : first);
}

Door::Door(int port, Answer answer)
    : listener_(Socket::listen_on_all_addresses(port)),
      answer_(std::move(answer)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Door::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::vector<pollfd> descriptors = {{listener_.descriptor(), POLLIN, 0}};
    {
      const std::scoped_lock lock(mutex_);
      for (const Visit& visit : visits_)
        descriptors.push_back(
            {visit.socket.descriptor(), visit.is_answered ? short{POLLOUT} : short{POLLIN}, 0});
    }
    poll(descriptors.data(), descriptors.size(), kPollMilliseconds);
    try {
      catch_up();
    } catch (const std::system_error&) {  // out of descriptors, and the caller will try again
      std::this_thread::sleep_for(Duration(kPollMilliseconds));
    }
  }
}

void Door::catch_up() {
  const std::scoped_lock lock(mutex_);
  visits_.remove_if([this](Visit& visit) { return serve(visit); });
  while (Socket socket = listener_.accept()) {
    if (serve(visits_.emplace_back(Visit{std::move(socket)}))) visits_.pop_back();
  }
}

bool Door::serve(Visit& visit) const {
  if (!visit.is_answered) {
    // A caller that has given up has still told what it knew.
    const bool is_open = drain(visit.socket, visit.bytes);
    try {
      std::optional<std::string> answer = answer_(visit.bytes);
      if (!answer) return !is_open || visit.deadline.has_passed();
      visit.bytes = std::move(*answer);
      visit.is_answered = true;
    } catch (const MalformedRecord&) {
      return true;
    }
  }
  visit.bytes.erase(0, visit.socket.write(visit.bytes));
  return visit.bytes.empty() || visit.deadline.has_passed();
}

void knock(std::vector<Knock>& knocks, const std::string& request) {
  struct Attempt {
    Knock* knock;
    Socket socket;
    std::string_view unsent;
    Deadline deadline;
  };
  std::list<Attempt> attempts;
  for (Knock& each : knocks) {
    try {
      attempts.push_back({&each, Socket::dial(each.door), request, Deadline(each.patience)});
    } catch (const std::system_error&) {
      each.has_ended = true;
    }
  }
  while (!attempts.empty()) {
    std::vector<pollfd> descriptors;
    for (const Attempt& each : attempts)
      descriptors.push_back(
          {each.socket.descriptor(), each.unsent.empty() ? short{POLLIN} : short{POLLOUT}, 0});
    poll(descriptors.data(), descriptors.size(), kPollMilliseconds / 10);
    attempts.remove_if([](Attempt& each) {
      if (!each.unsent.empty()) each.unsent.remove_prefix(each.socket.write(each.unsent));
      each.knock->has_ended = !drain(each.socket, each.knock->answer);
      return each.knock->has_ended || each.deadline.has_passed();
    });
  }
}

}  // namespace cgx::strategy
