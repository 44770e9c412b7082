// Makes device tensors, and converts between them and the host tensors that the CPU's kernels take and give.
#pragma once

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/resize_ops.h>
#include <c10/core/CPUAllocator.h>

#include "races.h"

namespace simulated {

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator, DEVICE_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  at::ScalarType type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, DEVICE_KEYS, type);
}

// The CPU's kernel serves, since it takes new memory from the storage's own allocator.
const Tensor& resize_(const Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(tensor.device());
  c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  return at::_ops::resize_::redispatch(cpu, tensor, c10::fromIntArrayRefSlow(sizes), format);
}

// `set_()` without arguments. The CPU's kernel would give the tensor a host storage.
Tensor& set_empty_(Tensor& tensor) {
  return tensor.set_(at::empty({0}, tensor.options()));
}

void record_stream(Tensor& tensor, Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

// The same bytes as a host storage, which keeps the device's alive.
c10::Storage host_view(const c10::Storage& storage) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr pointer(storage.mutable_data(), new c10::Storage(storage), release, at::kCPU);
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(pointer), c10::GetCPUAllocator(),
                      /*resizable=*/true);
}

// The same bytes as a host tensor.
Tensor host_view(const Tensor& tensor) {
  if (!is_on_device(tensor)) {
    return tensor;
  }
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(host_view(tensor._indices()), host_view(tensor._values()), tensor.sizes(),
                                         tensor.options().device(at::kCPU), tensor.is_coalesced());
  }
  c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(host_view(tensor.storage()), cpu, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// What a CPU kernel has returned, in the device's memory, as if `op` had written it there.
Tensor device_copy(const Tensor& result, Device device, const char* op) {
  if (result.is_sparse()) {
    Tensor indices = device_copy(result._indices(), device, op);
    Tensor values = device_copy(result._values(), device, op);
    return at::_sparse_coo_tensor_unsafe(indices, values, result.sizes(), result.options().device(device),
                                         result.is_coalesced());
  }
  c10::DeviceGuard guard(device);
  size_t bytes = at::detail::computeStorageNbytes(result.sizes(), result.strides(), result.itemsize());
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, device_allocator.allocate_unfilled(bytes),
                       &device_allocator, /*resizable=*/true);
  if (bytes > 0) {
    std::memcpy(storage.mutable_data(), result.const_data_ptr(), bytes);
  }
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DEVICE_KEYS, result.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
  note_write(tensor, op);
  return tensor;
}

}  // namespace simulated
