// Every operator without a kernel of its own: check it as a GPU would, then run the CPU's kernel on the same bytes.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <string_view>
#include <unordered_set>

#include "random.h"
#include "waits.h"

namespace simulated {

using Names = std::unordered_set<std::string_view>;

// Their CPU kernels only describe tensors or call other operators, so they can be given device tensors.
const Names& WITHOUT_ARITHMETIC = *new Names{
    "resize_", "set_", "is_set_to", "native_dropout", "empty", "empty_like", "clone", "copy_",
    // of sparse tensors
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_nnz", "sparse_dim", "dense_dim",
    "_dimI", "_dimV", "is_coalesced", "_coalesced_", "copy_sparse_to_sparse_", "sparse_resize_",
    "sparse_resize_and_clear_", "resize_as_sparse_"};

// On CUDA too, their indices or lengths may be on the host.
const Names& WITH_HOST_INDICES = *new Names{"index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"};

// "add" of "aten::add". It lives as long as the operator.
const char* short_name(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name.c_str() + name.find("::") + 2;
}

bool returns_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias && !alias->isWrite();
}

// A CPU kernel's bits depend on its thread count, and autograd's thread for a device would keep the one it began with.
void use_thread_count_of_forward() {
  static std::atomic<int> of_forward = at::get_num_threads();
  if (torch::autograd::get_current_graph_task_id() == -1) {
    of_forward = at::get_num_threads();
  } else if (at::get_num_threads() != of_forward) {
    at::set_num_threads(of_forward);
  }
}

// One call of an operator. Its arguments, and later its results, are the last values on the stack.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), name_(short_name(op.schema())) {}

  void run() {
    view_arguments_on_host();
    Device device = checked_device();
    if (generator_) {
      bool is_given = !generator_->isNone();
      *generator_ = next_host_generator(is_given ? generator_->toGenerator() : default_generator(device.index()));
    }
    for (const Operand& operand : operands_) {
      note_access(operand.tensor, operand.is_written, name_);
    }
    if (makes_host_wait()) {
      host_waits(clock_of(current_queue(device.index())), name_);
    }

    use_thread_count_of_forward();
    op_.callBoxed(stack_);

    for (const Operand& operand : operands_) {
      if (operand.is_written) {
        follow_resize(operand);
      }
    }
    move_results_to_device(device);
  }

 private:
  struct Operand {
    Tensor tensor;
    Tensor view;  // on the host
    bool is_written;
  };

  void view_arguments_on_host() {
    const auto& arguments = op_.schema().arguments();
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& argument = arguments[i];
      c10::IValue& value = torch::jit::peek(stack_, i, arguments.size());
      bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      if (value.isTensor()) {
        value = view_tensor(value.toTensor(), is_written);
      } else if (value.isTensorList() || value.isOptionalTensorList()) {
        value = view_list(value, is_written);
      } else if (value.isDevice() && value.toDevice().type() == DEVICE_TYPE) {
        device_ = Device(DEVICE_TYPE, index_of(value.toDevice()));
        value = Device(at::kCPU);
      } else if (argument.name() == "generator") {
        generator_ = &value;
      } else if (argument.name() == "output_size") {
        is_told_output_size_ = !value.isNone();
      }
    }
  }

  c10::IValue view_list(const c10::IValue& value, bool is_written) {
    bool is_of_indices = value.isOptionalTensorList();
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      if (item.isTensor()) {
        const Tensor& tensor = item.toTensor();
        has_device_mask_ |= is_of_indices && is_on_device(tensor) && tensor.scalar_type() == at::kBool;
        list.set(i, view_tensor(tensor, is_written));
      }
    }
    return list;
  }

  Tensor view_tensor(const Tensor& tensor, bool is_written) {
    if (!tensor.defined()) {
      return tensor;
    }
    if (!is_on_device(tensor)) {
      note_host_tensor(tensor, is_written);
      return tensor;
    }
    if (!device_) {
      device_ = tensor.device();
    } else if (*device_ != tensor.device()) {
      wrong_device_ = tensor.device();
    }
    for (Operand& operand : operands_) {  // kernels ask whether two arguments are the same tensor
      if (operand.tensor.is_same(tensor)) {
        operand.is_written |= is_written;
        return operand.view;
      }
    }
    operands_.push_back({tensor, host_view(tensor), is_written});
    return operands_.back().view;
  }

  void note_host_tensor(const Tensor& tensor, bool is_written) {
    bool is_scalar = tensor.dim() == 0;
    bool may_be_read = is_scalar || (!tensor.is_floating_point() && WITH_HOST_INDICES.contains(name_));
    has_host_scalar_ |= is_scalar;
    if (is_written || !may_be_read) {
      wrong_device_ = tensor.device();
    }
  }

  Device checked_device() const {
    // With no tensor on the device, it is the generator that has brought the call here.
    TORCH_CHECK(device_ || !generator_, "Expected a 'cpu' device type for generator but found '", DEVICE_TYPE, "'");
    Device device = device_.value_or(Device(DEVICE_TYPE, current_device));
    TORCH_CHECK(!wrong_device_,
                "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                *wrong_device_, "! (in ", name_, ")");
    return device;
  }

  // Whether the host needs values from the device, to return them or to size the result.
  bool makes_host_wait() const {
    if (is_told_output_size_) {
      return false;
    }
    if (WITH_HOST_INDICES.contains(name_)) {
      // x[mask] has been counted already, at the `nonzero` that gives its shape. x[mask] = number is a masked_fill.
      return has_device_mask_ && !has_host_scalar_ && std::string_view(name_) != "index";
    }
    return op_.hasTag(at::Tag::dynamic_output_shape) || op_.hasTag(at::Tag::data_dependent_output);
  }

  // A kernel may have given the view that it wrote another shape, or other memory.
  void follow_resize(const Operand& operand) const {
    const Tensor& tensor = operand.tensor;
    const Tensor& view = operand.view;
    if (tensor.is_sparse()) {
      tensor.copy_(device_copy(view, tensor.device(), name_));
    } else if (view.storage().data() != tensor.storage().data()) {
      tensor.set_(device_copy(view, tensor.device(), name_));
    } else if (view.sizes() != tensor.sizes() || view.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
    }
  }

  void move_results_to_device(Device device) {
    size_t count = op_.schema().returns().size();
    for (size_t i = 0; i < count; ++i) {
      c10::IValue& result = torch::jit::peek(stack_, i, count);
      if (result.isTensor()) {
        result = result_on_device(result.toTensor(), device);
      } else if (result.isTensorList()) {
        auto list = result.toTensorList();
        for (size_t j = 0; j < list.size(); ++j) {
          list.set(j, result_on_device(list.get(j), device));
        }
      }
    }
  }

  Tensor result_on_device(const Tensor& result, Device device) const {
    for (const Operand& operand : operands_) {
      if (operand.view.is_same(result)) {  // in place, or `out=`
        return operand.tensor;
      }
    }
    return result.defined() ? device_copy(result, device, name_) : result;
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const char* name_;
  c10::SmallVector<Operand, 6> operands_;  // the arguments that are on the device
  std::optional<Device> device_;
  std::optional<Device> wrong_device_;
  c10::IValue* generator_ = nullptr;  // its place on the stack, if the operator draws random numbers
  bool has_device_mask_ = false;
  bool has_host_scalar_ = false;
  bool is_told_output_size_ = false;
};

void run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (returns_view(op.schema()) || WITHOUT_ARITHMETIC.contains(short_name(op.schema()))) {
    bool is_sparse = keys.has(c10::DispatchKey::Sparse);
    op.callBoxedForDispatchKey(is_sparse ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU, *stack);
    return;
  }
  // The call has been through both already, as the device's.
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  HostCall(op, *stack).run();
}

}  // namespace simulated
