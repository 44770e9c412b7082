// Finds two streams at the same bytes, one of them writing, with no wait between them.
#pragma once

#include <ATen/EmptyTensor.h>

#include "memory.h"

namespace simulated {

// The offset in its storage of the byte after the tensor's last.
int64_t end_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

const char* verb(const Access& access) {
  return access.writes ? " writes" : " reads";
}

void check_order(const Access& earlier, const Access& later) {
  bool overlaps = earlier.begin < later.end && later.begin < earlier.end;
  if (overlaps && (earlier.writes || later.writes)) {
    TORCH_CHECK(comes_after(later.tick.queue, earlier.tick),
                "Stream race: ", later.op, verb(later), " on stream ", later.tick.queue.stream,
                " what ", earlier.op, verb(earlier), " on stream ", earlier.tick.queue.stream,
                ", and has not waited for it.");
  }
}

// Whether all that would race with `earlier` races with `later` as well.
bool supersedes(const Access& later, const Access& earlier) {
  bool covers = later.begin <= earlier.begin && earlier.end <= later.end;
  bool reads_again = !earlier.writes && earlier.tick.queue == later.tick.queue;
  return covers && (later.writes || reads_again);
}

// Notes that `op` uses the tensor on the current stream, and raises if another stream may still be at it.
void note_access(const Tensor& tensor, bool writes, const char* op) {
  if (tensor.is_sparse()) {
    note_access(tensor._values(), writes, op);
    return;
  }
  if (tensor.numel() == 0) {
    return;
  }
  int64_t begin = tensor.storage_offset() * tensor.itemsize();
  int64_t end = end_of(tensor);
  TORCH_CHECK(end <= int64_t(tensor.storage().nbytes()),
              "CUDA error: an illegal memory access in ", op, ": the storage is freed.");
  Block* block = block_of(tensor.storage().data_ptr());
  if (!block) {
    return;
  }

  Lock lock(mutex);
  Access access{enqueue(current_queue(tensor)), begin, end, writes, op};
  for (const Access& earlier : block->accesses) {
    check_order(earlier, access);
  }
  std::erase_if(block->accesses, [&](const Access& earlier) {
    return supersedes(access, earlier) || host_clock.has_seen(earlier.tick);
  });
  block->accesses.push_back(access);
}

void note_read(const Tensor& tensor, const char* op) {
  note_access(tensor, /*writes=*/false, op);
}

void note_write(const Tensor& tensor, const char* op) {
  note_access(tensor, /*writes=*/true, op);
}

}  // namespace simulated
