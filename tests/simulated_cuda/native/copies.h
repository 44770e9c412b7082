// `copy_`, which is also behind `to`, `cpu` and `clone`: who waits for whom in each direction.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "waits.h"

namespace simulated {

// If the devices differ, the current stream of each waits for the other's, as in torch's CUDA kernel.
void copy_on_devices(Tensor& to, const Tensor& from) {
  Queue source = current_queue(from);
  Queue target = current_queue(to);
  note_read(from, "copy_");
  if (source != target) {
    queue_waits(target, clock_of(source));
  }
  note_write(to, "copy_");
  if (source != target) {
    queue_waits(source, clock_of(target));
  }
  host_view(to).copy_(host_view(from));
}

void copy_to_device(Tensor& to, const Tensor& from, bool non_blocking) {
  note_write(to, "copy_");
  if (!non_blocking) {
    host_waits(clock_of(current_queue(to)), "a blocking copy to the device");
  }
  if (non_blocking && is_pinned(from.const_data_ptr())) {
    start_transfer_to_device(to, from);
  } else {
    host_view(to).copy_(from);
  }
}

void copy_to_host(Tensor& to, const Tensor& from, bool non_blocking) {
  note_read(from, "copy_");
  if (!non_blocking) {
    host_waits(clock_of(current_queue(from)), "a copy to the host");
  }
  if (non_blocking && is_pinned(to.const_data_ptr())) {
    start_transfer_to_host(to, from);
  } else {
    to.copy_(host_view(from));
  }
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_same(from) || to.numel() == 0) {
    return to;
  }
  if (from._is_zerotensor()) {  // it has no memory
    return to.zero_();
  }
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (!is_on_device(to)) {
    copy_to_host(to, from, non_blocking);
  } else if (!is_on_device(from)) {
    copy_to_device(to, from, non_blocking);
  } else {
    copy_on_devices(to, from);
  }
  return to;
}

}  // namespace simulated
