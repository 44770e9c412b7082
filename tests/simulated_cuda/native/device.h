// Which kind of device is simulated, how many there are, and which device and stream a thread has chosen.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

// Torch's CPU build leaves the dispatch key of CUDA empty, and that of PrivateUse1 too.
#ifdef SIMULATE_PRIVATE_USE
#define DEVICE_KEY PrivateUse1
#define SPARSE_DEVICE_KEY SparsePrivateUse1
#else
#define DEVICE_KEY CUDA
#define SPARSE_DEVICE_KEY SparseCUDA
#endif

namespace simulated {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr c10::DeviceType DEVICE_TYPE = c10::DeviceType::DEVICE_KEY;
constexpr c10::DispatchKeySet DEVICE_KEYS(c10::DispatchKey::DEVICE_KEY);
constexpr int MAX_DEVICES = 16;

// Tensors outlive static objects, so whatever their deleters use is never destroyed.
template <typename T>
T& immortal() {
  return *new T();
}

// One lock guards all the state of the simulation. Operators compute outside it.
std::recursive_mutex& mutex = immortal<std::recursive_mutex>();
using Lock = std::lock_guard<std::recursive_mutex>;

DeviceIndex device_count = 0;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[MAX_DEVICES] = {};

DeviceIndex index_or_current(DeviceIndex index) {
  return index < 0 ? current_device : index;
}

DeviceIndex index_of(Device device) {
  DeviceIndex index = index_or_current(device.index());
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return index;
}

bool is_on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == DEVICE_TYPE;
}

}  // namespace simulated
