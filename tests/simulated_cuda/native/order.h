// What a GPU would have been free to reorder.
//
// All work runs at once, in the caller's thread. Each piece of it gets the next tick of its stream, and each stream
// has a vector clock: for every stream, the last tick that it has waited for. The host has such a clock too.
#pragma once

#include <map>

#include "device.h"

namespace simulated {

// One stream of one device. Stream 0 of two devices are two queues.
struct Queue {
  DeviceIndex device;
  c10::StreamId stream;

  auto operator<=>(const Queue&) const = default;
};

// One piece of work.
struct Tick {
  Queue queue;
  int64_t number;
};

class Clock {
 public:
  bool has_seen(const Tick& tick) const {
    auto found = latest_.find(tick.queue);
    return found != latest_.end() && found->second >= tick.number;
  }

  void merge(const Clock& other) {
    for (const auto& [queue, number] : other.latest_) {
      int64_t& own = latest_[queue];
      own = std::max(own, number);
    }
  }

  Tick advance(Queue queue) {
    return {queue, ++latest_[queue]};
  }

 private:
  std::map<Queue, int64_t> latest_;
};

auto& queue_clocks = immortal<std::map<Queue, Clock>>();
auto& host_clock = immortal<Clock>();

Queue queue_of(Stream stream) {
  return {index_of(stream.device()), stream.id()};
}

Queue current_queue(DeviceIndex device) {
  return {device, current_streams[device]};
}

Queue current_queue(const Tensor& tensor) {
  return current_queue(tensor.device().index());
}

Tick enqueue(Queue queue) {
  Lock lock(mutex);
  return queue_clocks[queue].advance(queue);
}

// All that has to be done before the queue is idle.
Clock clock_of(Queue queue) {
  Lock lock(mutex);
  return queue_clocks[queue];
}

Clock clock_of_device(DeviceIndex device) {
  Lock lock(mutex);
  Clock all;
  for (const auto& [queue, clock] : queue_clocks) {
    if (queue.device == device) {
      all.merge(clock);
    }
  }
  return all;
}

void queue_waits(Queue queue, const Clock& awaited) {
  Lock lock(mutex);
  queue_clocks[queue].merge(awaited);
}

// Whether `earlier` is sure to be done before what is put on `queue` next: the queue or the host has waited for it.
bool comes_after(Queue queue, const Tick& earlier) {
  Lock lock(mutex);
  return queue_clocks[queue].has_seen(earlier) || host_clock.has_seen(earlier);
}

}  // namespace simulated
