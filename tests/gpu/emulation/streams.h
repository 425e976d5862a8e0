#pragma once

// Streams that put everything off. Queued work runs only when the host needs its result, and then only the
// work that the result is ordered after. So a missing wait gives a wrong result every time, and not now and
// then.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace emulated {

using StreamId = std::int64_t;

inline constexpr StreamId kDefaultStream = 0;

// How much had been queued on a stream.
struct Point {
  StreamId stream = kDefaultStream;
  std::uint64_t count = 0;
};

StreamId new_stream(const std::string& role);
std::string role_of(StreamId stream);

// `name` may be null, for work that a user could not see.
void queue(StreamId stream, const char* name, std::function<void()> work);
std::string last_name_on(StreamId stream);

Point end_of(StreamId stream);
void queue_wait(StreamId stream, Point point);
void run_to(Point point);
void run_everything();
bool is_reached(Point point);
std::int64_t pending_work();

// Like `is_reached`, but also lets the stream get there, unless `hold` is on.
bool poll(Point point);
void hold(bool on);

// Every wait that the product asks for is named, and any one can be left out.
bool grants(const std::string& wait);
void omit(const std::string& wait);

// What has happened since the last call: waits, calls of NCCL, and uses of a device that is not the rank's.
void note(const std::string& event);
std::vector<std::string> take_notes();

}  // namespace emulated
