// Device memory and pinned memory. Both are host memory, with accounts.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <set>

#include "order.h"

namespace simulated {

// A read or a write of the bytes [begin, end) of a block.
struct Access {
  Tick tick;
  int64_t begin;
  int64_t end;
  bool writes;
  const char* op;
};

// One allocation.
struct Block {
  void* data;
  int64_t bytes;
  Queue owner;                   // where it was allocated, and where the caching allocator would hand it out again
  std::vector<Access> accesses;  // those that a later one could race with
  std::set<Queue> recorded;      // by record_stream
};

void free_block(void* block);

// Null for memory that is not from this allocator.
Block* block_of(const c10::DataPtr& pointer) {
  return pointer.cast_context<Block>(free_block);
}

class DeviceAllocator : public c10::DeviceAllocator {
 public:
  int64_t capacity = 0;  // of each device

  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr pointer = allocate_unfilled(bytes);
    if (bytes > 0) {
      std::memset(pointer.get(), 0xFF, bytes);  // NaN, for whoever reads before writing
    }
    return pointer;
  }

  c10::DataPtr allocate_unfilled(size_t wanted) {
    int64_t bytes = (wanted + GRANULE - 1) / GRANULE * GRANULE;
    Queue queue = current_queue(current_device);
    {
      Lock lock(mutex);
      check_room(queue.device, bytes);
      check_reuse(queue);
      for (auto* counter : counters(queue.device)) {
        counter->increase(bytes);
      }
    }
    void* data = c10::alloc_cpu(bytes);
    return {data, new Block{data, bytes, queue}, free_block, Device(DEVICE_TYPE, queue.device)};
  }

  void take_back(const Block& block) {
    Lock lock(mutex);
    for (const Access& access : block.accesses) {
      if (!block.recorded.contains(access.tick.queue) && !comes_after(block.owner, access.tick)) {
        freed_in_use_[block.owner].push_back(access);
      }
    }
    for (auto* counter : counters(block.owner.device)) {
      counter->decrease(block.bytes);
    }
    c10::free_cpu(block.data);
  }

  void recordStream(const c10::DataPtr& pointer, Stream stream) override {
    Lock lock(mutex);
    if (Block* block = block_of(pointer)) {
      block->recorded.insert(queue_of(stream));
    }
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return {free_bytes(device), capacity};
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    Lock lock(mutex);
    return stats_[device];
  }

  void resetPeakStats(DeviceIndex device) override {
    Lock lock(mutex);
    for (auto* counter : counters(device)) {
      counter->reset_peak();
    }
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    Lock lock(mutex);
    for (auto* counter : counters(device)) {
      counter->reset_accumulated();
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool initialized() override {
    return true;
  }

  void emptyCache(c10::MempoolId_t) override {}

 private:
  static constexpr size_t GRANULE = 512;  // as in CUDA's caching allocator

  // Nothing is cached, so these three are always equal.
  std::array<c10::CachingAllocator::Stat*, 3> counters(DeviceIndex device) {
    auto& stats = stats_[device];
    return {&stats.allocated_bytes[0], &stats.reserved_bytes[0], &stats.active_bytes[0]};
  }

  int64_t free_bytes(DeviceIndex device) const {
    return capacity - stats_[device].allocated_bytes[0].current;
  }

  void check_room(DeviceIndex device, int64_t bytes) const {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= free_bytes(device),
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes. GPU ", int(device),
                     " has a total capacity of ", capacity, " of which ", free_bytes(device), " are free.");
  }

  // A block that is freed may be the very next one that its stream is given.
  void check_reuse(Queue queue) {
    for (const Access& access : std::exchange(freed_in_use_[queue], {})) {
      TORCH_CHECK(comes_after(queue, access.tick),
                  "Stream race: memory is given out again while ", access.op, " on stream ", access.tick.queue.stream,
                  " may still use it. Call record_stream, or wait before freeing.");
    }
  }

  c10::CachingDeviceAllocator::DeviceStats stats_[MAX_DEVICES];
  std::map<Queue, std::vector<Access>> freed_in_use_;  // by owner: what other streams may still do to freed blocks
};

auto& device_allocator = immortal<DeviceAllocator>();

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  device_allocator.take_back(*block);
}

void resize_storage(c10::Storage storage, int64_t bytes) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_allocator.allocate(bytes);
  size_t kept = std::min<size_t>(bytes, storage.nbytes());
  if (kept > 0) {
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

auto& pinned_sizes = immortal<std::map<const char*, size_t>>();  // by first byte

bool is_pinned(const void* data) {
  Lock lock(mutex);
  auto after = pinned_sizes.upper_bound(static_cast<const char*>(data));
  if (after == pinned_sizes.begin()) {
    return false;
  }
  auto [start, bytes] = *std::prev(after);
  return data < start + bytes;
}

class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (data) {
      Lock lock(mutex);
      pinned_sizes[static_cast<char*>(data)] = bytes;
    }
    return {data, data, unpin_and_free, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void unpin_and_free(void* data) {
    Lock lock(mutex);
    pinned_sizes.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
};

auto& pinned_allocator = immortal<PinnedAllocator>();

}  // namespace simulated
