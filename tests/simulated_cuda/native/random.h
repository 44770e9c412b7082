// Random numbers. A generator is a seed and an offset, as CUDA's is, and gives other numbers than the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <map>

#include "device.h"

namespace simulated {

class Generator : public c10::GeneratorImpl {
 public:
  explicit Generator(DeviceIndex index) : GeneratorImpl(Device(DEVICE_TYPE, index), DEVICE_KEYS) {}

  void set_current_seed(uint64_t seed) override {
    state_ = {seed, 0};
  }

  uint64_t current_seed() const override {
    return state_.seed;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }

  void set_offset(uint64_t offset) override {
    state_.offset = offset;
  }

  uint64_t get_offset() const override {
    return state_.offset;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Tensor bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  Generator* clone_impl() const override {
    auto* clone = new Generator(device().index());
    clone->state_ = state_;
    return clone;
  }

  State state_{c10::default_rng_seed_val, 0};
};

auto& default_generators = immortal<std::map<DeviceIndex, at::Generator>>();

const at::Generator& default_generator(DeviceIndex wanted) {
  DeviceIndex index = index_or_current(wanted);
  Lock lock(mutex);
  if (!default_generators.contains(index)) {
    default_generators[index] = at::make_generator<Generator>(index);
  }
  return default_generators[index];
}

// Advances the device's generator, and returns a CPU generator for one kernel to draw from.
at::Generator next_host_generator(at::Generator generator) {
  constexpr uint64_t OFFSET_STEP = 4;                    // CUDA's offsets are multiples of it
  constexpr uint64_t SEED_MIXER = 0x9E3779B97F4A7C15;    // two large odd numbers,
  constexpr uint64_t OFFSET_MIXER = 0xBF58476D1CE4E5B9;  // from SplitMix64

  TORCH_CHECK(generator.device().type() == DEVICE_TYPE,
              "Expected a '", DEVICE_TYPE, "' device type for generator but found '", generator.device().type(), "'");
  Lock lock(mutex);
  generator.set_offset(generator.get_offset() + OFFSET_STEP);
  uint64_t mixed = generator.current_seed() * SEED_MIXER + generator.get_offset() * OFFSET_MIXER;
  return at::detail::createCPUGenerator(mixed >> 32);  // it uses 32 bits of a seed, and the upper are better mixed
}

}  // namespace simulated
