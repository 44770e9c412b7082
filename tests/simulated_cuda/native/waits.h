// The host waits for a device, or asks whether it is done.
#pragma once

#include "transfers.h"

namespace simulated {

enum SyncDebugMode : int64_t { SILENT, WARN, RAISE };  // as torch.cuda.set_sync_debug_mode numbers them

int64_t sync_debug_mode = SILENT;
int64_t host_wait_count = 0;
auto& sleeps = immortal<std::vector<Tick>>();  // those that may still be running

void host_sees_done(const Clock& work) {
  {
    Lock lock(mutex);
    host_clock.merge(work);
    std::erase_if(sleeps, [](const Tick& sleep) { return host_clock.has_seen(sleep); });
  }
  finish_awaited_transfers();
}

void host_waits(const Clock& work, const char* cause) {
  host_sees_done(work);
  {
    Lock lock(mutex);
    ++host_wait_count;
  }
  TORCH_CHECK(sync_debug_mode != RAISE, "called a synchronizing CUDA operation: ", cause);
  if (sync_debug_mode == WARN) {
    TORCH_WARN("called a synchronizing CUDA operation: ", cause);
  }
}

// torch.cuda._sleep, which is how a test makes a stream busy.
void enqueue_sleep() {
  Lock lock(mutex);
  sleeps.push_back(enqueue(current_queue(current_device)));
}

// Work is done as soon as the host asks, unless it is behind a sleep. A sleep outlasts one question, so that the answer
// does not depend on the time, and a loop that polls comes to an end.
bool host_polls(const Clock& work) {
  {
    Lock lock(mutex);
    size_t running = std::erase_if(sleeps, [&](const Tick& sleep) { return work.has_seen(sleep); });
    if (running > 0) {
      return false;
    }
  }
  host_sees_done(work);
  return true;
}

}  // namespace simulated
