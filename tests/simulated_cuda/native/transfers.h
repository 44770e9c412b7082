// Non-blocking copies between pinned memory and a device. To the host they are under way until it has waited.
#pragma once

#include <cmath>

#include "tensors.h"

namespace simulated {

struct Transfer {
  enum Direction { TO_HOST, TO_DEVICE };

  Direction direction;
  Tick tick;
  Tensor pinned;
  Tensor values;                // what is being copied
  bool is_overwritten = false;  // by a later copy to the host, which is in order
};

auto& transfers = immortal<std::vector<Transfer>>();

constexpr int JUNK_INTEGER = 113;  // fits every integer type, and is seldom a right answer

bool precedes_in_same_memory(const Transfer& earlier, const Tensor& pinned, Queue queue) {
  return earlier.pinned.is_alias_of(pinned) && comes_after(queue, earlier.tick);
}

// The pinned tensor holds junk until the host has waited.
void start_transfer_to_host(Tensor& pinned, const Tensor& from) {
  Queue queue = current_queue(from);
  Tensor values = host_view(from).clone(at::MemoryFormat::Contiguous);
  Lock lock(mutex);
  for (Transfer& earlier : transfers) {
    earlier.is_overwritten |= precedes_in_same_memory(earlier, pinned, queue);
  }
  pinned.fill_(pinned.is_floating_point() ? at::Scalar(NAN) : at::Scalar(JUNK_INTEGER));
  transfers.push_back({Transfer::TO_HOST, enqueue(queue), pinned.detach(), values});
}

// The values are kept, to see whether the host changes them before it has waited.
void start_transfer_to_device(Tensor& to, const Tensor& pinned) {
  Queue queue = current_queue(to);
  Lock lock(mutex);
  for (Transfer& earlier : transfers) {
    // A device may read back what it has sent to the host, which has not waited for either copy. ZeRO 3 does.
    if (earlier.direction == Transfer::TO_HOST && precedes_in_same_memory(earlier, pinned, queue)) {
      earlier.pinned.copy_(earlier.values);
    }
  }
  host_view(to).copy_(pinned);
  Tensor values = pinned.detach().clone(at::MemoryFormat::Contiguous);
  transfers.push_back({Transfer::TO_DEVICE, enqueue(queue), pinned.detach(), values});
}

std::vector<Transfer> take_awaited_transfers() {
  Lock lock(mutex);
  std::vector<Transfer> awaited;
  for (Transfer& transfer : std::exchange(transfers, {})) {
    auto& list = host_clock.has_seen(transfer.tick) ? awaited : transfers;
    list.push_back(std::move(transfer));
  }
  return awaited;
}

bool is_source_intact(const Transfer& transfer) {
  Tensor now = transfer.pinned.contiguous();
  return std::memcmp(now.const_data_ptr(), transfer.values.const_data_ptr(), now.nbytes()) == 0;
}

void finish_awaited_transfers() {
  c10::InferenceMode may_write_any_tensor;
  for (Transfer& transfer : take_awaited_transfers()) {
    if (transfer.direction == Transfer::TO_HOST) {
      transfer.pinned.copy_(transfer.values);
    } else {
      TORCH_CHECK(transfer.is_overwritten || is_source_intact(transfer),
                  "Stream race: the host changed pinned memory while a non_blocking copy could be reading it.");
    }
  }
}

}  // namespace simulated
