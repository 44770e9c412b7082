// What ATen asks about an accelerator: whether it is there, its generators, and its pinned memory.
#pragma once

#include <ATen/Context.h>

#include "memory.h"
#include "random.h"

namespace simulated {

template <typename Interface>
struct CommonHooks : Interface {
  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return true;
  }

  bool hasPrimaryContext(DeviceIndex) const override {
    return true;
  }

  DeviceIndex deviceCount() const override {
    return device_count;
  }

  DeviceIndex getCurrentDevice() const override {
    return current_device;
  }

  Device getDeviceFromPtr(void*) const override {
    return Device(DEVICE_TYPE, current_device);
  }

  bool isPinnedPtr(const void* data) const override {
    return is_pinned(data);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator;
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
};

#ifdef SIMULATE_PRIVATE_USE

struct Hooks : CommonHooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

void install_hooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

#else

struct Hooks : CommonHooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override {
    return true;
  }

  int getNumGPUs() const override {
    return device_count;
  }

  c10::Allocator* getCUDADeviceAllocator() const override {
    return &device_allocator;
  }

  // Batch norm asks these two even where there is no cuDNN, and the interface's own raise.
  double batchnormMinEpsilonCuDNN() const override {
    return 0;
  }

  long versionCuDNN() const override {
    return 0;
  }

  std::string showConfig() const override {
    return "  - simulated CUDA\n";
  }
};

// By the end of its import torch has cached the hooks of a build without CUDA, so ours are built in their place.
void install_hooks() {
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  auto* cached = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  new (cached) Hooks;
}

#endif

}  // namespace simulated
