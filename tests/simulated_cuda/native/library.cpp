// Registers the simulated device with torch, and gives Python `torch.ops.simulated`.
//
// This is the only translation unit, since most of a build's time goes into parsing torch's headers. That is why the
// headers beside it hold definitions.
#include <pthread.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "copies.h"
#include "fallback.h"
#include "hooks.h"
#include "streams.h"

namespace simulated {

torch::CppFunction host_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_host>();
}

// Kernels stay registered for as long as their library lives, so it is never destroyed.
torch::Library& kernels_for(const char* op_namespace, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, op_namespace, key, __FILE__, __LINE__);
}

void register_dense_kernels() {
  kernels_for("_", c10::DispatchKey::DEVICE_KEY).fallback(host_kernel());

  torch::Library& aten = kernels_for("aten", c10::DispatchKey::DEVICE_KEY);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy_);
  aten.impl("resize_", resize_);
  aten.impl("set_", set_empty_);
  aten.impl("record_stream", record_stream);
  // A fallback ranks below a composite kernel, and the composites of these would take another path than the CPU's.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    aten.impl(name, host_kernel());
  }
  // Their composites call the `out` overload with a scalar, and the CPU's kernel would warn that it resizes it.
  for (const char* name : {"mse_loss", "smooth_l1_loss"}) {
    aten.impl(name, host_kernel());
  }
}

// Each by name, since a fallback would rank below the composite kernels that are meant for dense tensors.
void register_sparse_kernels() {
  torch::Library& aten = kernels_for("aten", c10::DispatchKey::SPARSE_DEVICE_KEY);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    bool is_missing = op->hasKernelForDispatchKey(c10::DispatchKey::SparseCPU) &&
                      !op->hasKernelForDispatchKey(c10::DispatchKey::SPARSE_DEVICE_KEY);
    if (is_missing && name.name.starts_with("aten::")) {
      aten.impl(c10::toString(name).c_str(), host_kernel());
    }
  }
}

// DistributedDataParallel insists on a timer for its device.
struct IdleTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override {
    return std::nullopt;
  }

  static std::unique_ptr<c10d::Timer> create(Device) {
    return std::make_unique<IdleTimer>();
  }
};

// A DataLoader may fork while another thread holds the lock, and that thread would not exist in the child.
void keep_lock_usable_after_fork() {
  auto before = [] { mutex.lock(); };
  auto in_parent = [] { mutex.unlock(); };
  auto in_child = [] { new (&mutex) std::recursive_mutex; };
  pthread_atfork(before, in_parent, in_child);
}

void install(int64_t devices, int64_t bytes_each) {
  TORCH_CHECK(devices <= MAX_DEVICES, "At most ", MAX_DEVICES, " devices can be simulated, not ", devices, ".");
  device_count = devices;
  device_allocator.capacity = bytes_each;

  register_dense_kernels();
  register_sparse_kernels();
  install_hooks();
  c10::impl::registerDeviceGuard(DEVICE_TYPE, new GuardImpl);
  c10::SetAllocator(DEVICE_TYPE, &device_allocator);
  c10d::TimerRegistry()->Register(DEVICE_TYPE, IdleTimer::create);
  at::globalContext().lazyInitDevice(DEVICE_TYPE);
  keep_lock_usable_after_fork();
}

// The tensor's bytes, for gloo to read or write on behalf of the current stream.
Tensor lend_to_collective(const Tensor& tensor, bool writes) {
  note_access(tensor, writes, "a collective");
  return host_view(tensor);
}

TORCH_LIBRARY(simulated, m) {
  m.def("install", install);
  m.def("lend_to_collective", lend_to_collective);
  m.def("resize_storage", resize_storage);
  m.def("sleep", enqueue_sleep);
  m.def("default_generator", [](int64_t index) { return default_generator(index); });
  m.def("device_count", [] { return int64_t(device_count); });
  m.def("host_waits", [] { return host_wait_count; });
  m.def("get_sync_debug_mode", [] { return sync_debug_mode; });
  m.def("set_sync_debug_mode", [](int64_t mode) { sync_debug_mode = mode; });
}

}  // namespace simulated
