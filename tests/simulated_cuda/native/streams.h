// Devices, streams and events, through the interface that torch has for every accelerator.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

#include "waits.h"

namespace simulated {

struct Event {
  Clock work;  // what its stream had been given when it was recorded
  std::chrono::steady_clock::time_point time;
};

// Torch holds an event as a pointer, which is null until it is recorded.
Clock work_before(void* event) {
  Lock lock(mutex);
  return event ? static_cast<Event*>(event)->work : Clock();
}

Stream make_stream(DeviceIndex device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(DEVICE_TYPE, device), id);
}

class GuardImpl : public c10::impl::DeviceGuardImplInterface {
 public:
  // Devices

  c10::DeviceType type() const override {
    return DEVICE_TYPE;
  }

  DeviceIndex deviceCount() const noexcept override {
    return device_count;
  }

  Device getDevice() const override {
    return Device(DEVICE_TYPE, current_device);
  }

  void setDevice(Device device) const override {
    current_device = index_of(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = index_or_current(device.index());
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  void synchronizeDevice(DeviceIndex index) const override {
    host_waits(clock_of_device(index_or_current(index)), "synchronize");
  }

  // Streams

  Stream getStream(Device device) const override {
    DeviceIndex index = index_of(device);
    return make_stream(index, current_streams[index]);
  }

  Stream getDefaultStream(Device device) const override {
    return make_stream(index_of(device), 0);
  }

  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return make_stream(index_of(device), ++last_id);
  }

  Stream getStreamFromGlobalPool(Device device, bool /*is_high_priority*/) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_streams[before.device_index()] = stream.id();
    return before;
  }

  bool queryStream(const Stream& stream) const override {
    return host_polls(clock_of(queue_of(stream)));
  }

  void synchronizeStream(const Stream& stream) const override {
    host_waits(clock_of(queue_of(stream)), "Stream.synchronize");
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }

  // Events

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    if (!*event) {
      *event = new Event;
    }
    *static_cast<Event*>(*event) = {clock_of(queue_of(stream)), std::chrono::steady_clock::now()};
  }

  void block(void* event, const Stream& stream) const override {
    queue_waits(queue_of(stream), work_before(event));
  }

  bool queryEvent(void* event) const override {
    return host_polls(work_before(event));
  }

  void synchronizeEvent(void* event) const override {
    if (event) {
      host_waits(work_before(event), "Event.synchronize");
    }
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

}  // namespace simulated
