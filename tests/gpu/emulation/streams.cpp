#include "tests/gpu/emulation/streams.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace emulated {
namespace {

struct Stream {
  std::string role;
  std::string last_name{};
  std::deque<std::pair<bool, std::function<void()>>> work{};  // whether it is named, and the work
  std::uint64_t queued = 0;
  std::uint64_t needed = 0;
  std::uint64_t done = 0;
  bool has_thread = false;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Stream> streams = {{"caller"}};
  bool held = false;
  std::string omitted;
  std::vector<std::string> notes;
};

State& state = *new State;  // the streams' threads never end

void serve(Stream* stream) {
  std::unique_lock lock(state.mutex);
  while (true) {
    state.changed.wait(lock, [&] { return stream->done < stream->needed; });
    std::function<void()> work = std::move(stream->work.front().second);
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    stream->work.pop_front();
    ++stream->done;
    state.changed.notify_all();
  }
}

// With the lock held.
void need(Point point) {
  Stream& stream = state.streams[point.stream];
  if (point.count <= stream.needed) return;
  stream.needed = point.count;
  if (!std::exchange(stream.has_thread, true)) std::thread(serve, &stream).detach();
  state.changed.notify_all();
}

}  // namespace

StreamId new_stream(const std::string& role) {
  const std::scoped_lock lock(state.mutex);
  state.streams.push_back({role});
  return std::ssize(state.streams) - 1;
}

std::string role_of(StreamId stream) {
  const std::scoped_lock lock(state.mutex);
  return state.streams[stream].role;
}

void queue(StreamId stream, const char* name, std::function<void()> work) {
  const std::scoped_lock lock(state.mutex);
  if (name != nullptr) state.streams[stream].last_name = name;
  state.streams[stream].work.emplace_back(name != nullptr, std::move(work));
  ++state.streams[stream].queued;
}

std::string last_name_on(StreamId stream) {
  const std::scoped_lock lock(state.mutex);
  return state.streams[stream].last_name;
}

Point end_of(StreamId stream) {
  const std::scoped_lock lock(state.mutex);
  return {stream, state.streams[stream].queued};
}

void queue_wait(StreamId stream, Point point) {
  queue(stream, nullptr, [point] { run_to(point); });
}

void run_to(Point point) {
  std::unique_lock lock(state.mutex);
  need(point);
  state.changed.wait(lock, [&] { return state.streams[point.stream].done >= point.count; });
}

void run_everything() {
  std::unique_lock lock(state.mutex);
  for (StreamId id = 0; id < std::ssize(state.streams); ++id) need({id, state.streams[id].queued});
  state.changed.wait(lock, [] {
    return std::ranges::all_of(state.streams, [](const Stream& each) { return each.done == each.needed; });
  });
}

bool is_reached(Point point) {
  const std::scoped_lock lock(state.mutex);
  return state.streams[point.stream].done >= point.count;
}

std::int64_t pending_work() {
  const std::scoped_lock lock(state.mutex);
  std::int64_t count = 0;
  for (const Stream& stream : state.streams) {
    count += std::ranges::count_if(stream.work, [](const auto& work) { return work.first; });
  }
  return count;
}

bool poll(Point point) {
  const std::scoped_lock lock(state.mutex);
  if (!state.held) need(point);
  return state.streams[point.stream].done >= point.count;
}

void hold(bool on) {
  const std::scoped_lock lock(state.mutex);
  state.held = on;
}

bool grants(const std::string& wait) {
  const std::scoped_lock lock(state.mutex);
  state.notes.push_back("wait: " + wait);
  return wait != state.omitted;
}

void omit(const std::string& wait) {
  const std::scoped_lock lock(state.mutex);
  state.omitted = wait;
}

void note(const std::string& event) {
  const std::scoped_lock lock(state.mutex);
  state.notes.push_back(event);
}

std::vector<std::string> take_notes() {
  const std::scoped_lock lock(state.mutex);
  return std::exchange(state.notes, {});
}

}  // namespace emulated
