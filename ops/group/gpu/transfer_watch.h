#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "ops/group/gpu/nccl.h"

namespace cgx::group {

// Keeps NCCL's sends and receives under the monitor's watch until they end. No other thread waits for them,
// so a dead peer would otherwise go unnoticed.
class TransferWatch {
 public:
  // Sends and receives that end together.
  struct Batch {
    std::list<control::Monitor::Watch> watches;
    control::Wait first;
    WorkPtr work;
  };

  TransferWatch(control::Monitor& monitor, const Nccl& nccl, c10::Device device)
      : monitor_(monitor), nccl_(nccl), device_(device) {}
  ~TransferWatch() { finish(); }

  void add(Batch batch);

  // Waits until all have ended, or the group is broken.
  void finish();

 private:
  void serve();
  bool has_ended(const Batch& batch) const;

  control::Monitor& monitor_;
  const Nccl& nccl_;
  const c10::Device device_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Batch> added_;
  bool finishing_ = false;
  std::thread thread_;
};

}  // namespace cgx::group
