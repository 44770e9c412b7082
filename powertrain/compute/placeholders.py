"""Tensors that keep their identity, shape and type while their values are elsewhere, and raise if those are used."""

# ruff: noqa: SIM905

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compat.dispatch import is_torch_function_enabled, subclasses_disabled, tree_leaves
from powertrain.compat.tensors import GRAD_ATTRIBUTES, make_subclass
from powertrain.errors import ConfigError

WEIGHT = (
    "a weight whose values are sharded over the ranks. Read or change it within "
    "`with runner.engine.full_parameters():`, which every rank has to enter, and reach it there through runner.model."
)
GRADIENT = (
    "a gradient that is sharded over the ranks, and that engine.full_parameters() does not gather either. For "
    "its norm use GradientNormCallback, to change it use the parameter's register_hook, or use --engine=ddp."
)

# These need no values of their first argument...
METADATA = frozenset(
    """
    __len__ __dir__ __hash__ _backward_hooks _base _cdata _has_compatible_shallow_copy_type _is_view
    _post_accumulate_grad_hooks _version device dim dtype element_size empty_like full_like get_device grad_dtype
    grad_fn has_names is_complex is_conj is_contiguous is_cpu is_cuda is_floating_point is_inference is_leaf is_meta
    is_mkldnn is_mps is_neg is_nested is_pinned is_quantized is_shared is_signed is_sparse is_sparse_csr is_xla is_xpu
    itemsize layout name names nbytes ndim ndimension nelement new new_empty new_full new_ones new_zeros
    numel ones_like output_nr rand_like randint_like randn_like register_hook register_post_accumulate_grad_hook
    requires_grad requires_grad_ result_type retain_grad retains_grad shape size storage_offset stride zeros_like
    """.split()
)
# ...and these none of their second.
LIKE_OTHER = frozenset("expand_as is_same_size reshape_as to type_as view_as".split())
# These give the tensor itself, as state_dict() and a module's to() ask for it, unless they have to convert it.
_ALIASES = frozenset("bfloat16 cpu cuda data detach double float half to type".split())


def unguarded() -> AbstractContextManager[Any]:
    """For engines: a context in which ``data`` and ``grad`` of a placeholder can be set, and it can be pickled."""
    return subclasses_disabled()


def name_of(func: Any) -> tuple[str, bool]:
    """The name of a function or attribute that reaches ``__torch_function__``, and whether it is being assigned."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name, False
    return getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__, name == "__set__"


class Placeholder(torch.Tensor):
    """A parameter becomes one by a change of class, so every reference to it follows, and its hooks stay on it."""

    _stands_for: str = WEIGHT
    _plain_class: type = torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_setter) = kwargs or {}, name_of(func)
        first: Any = args[0] if args else None
        with unguarded():
            if name in METADATA or (name in LIKE_OTHER and not is_placeholder(first)):
                return func(*args, **kwargs)
            if name in GRAD_ATTRIBUTES and is_placeholder(first):
                is_real = first.grad is not None and not is_placeholder(first.grad)  # it is being shown to a hook
                if not is_setter or is_real or args[1] is None or args[1] is first.grad:
                    return func(*args, **kwargs)
                raise ConfigError(f"Cannot assign {GRADIENT}")
            if name == "data" and is_setter:
                if args[1] is first:
                    return None
            elif name in ("data", "detach"):
                return placeholder_like(first, stands_for=first._stands_for)
            elif name == "new_tensor" and not is_placeholder(args[1] if len(args) > 1 else None):
                return func(*args, **kwargs)
            elif name in _ALIASES and is_placeholder(first):
                result = func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
                if isinstance(result, str):
                    return result
                if (result.dtype, result.device) == (first.dtype, first.device) and not kwargs.get("copy"):
                    return first
        raise _misuse(f"{name} = ..." if is_setter else name, (args, kwargs))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Placeholder(shape={tuple(self.shape)}, dtype={self.dtype}; see engine.full_parameters())"

    def __format__(self, format_spec: str) -> str:
        if format_spec:
            raise _misuse("format", self)
        return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise _misuse("deepcopy", self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_torch_function_enabled():
            raise _misuse("pickle", self)
        outline = self._plain_class, self.shape, self.dtype, self.device, self.requires_grad
        return _rebuild, outline, vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _Detached(Placeholder):
    """Guarded in torch's dispatcher too, which ``torch.tensor(weight.data)`` reaches without a Python call."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name not in METADATA:
            raise _misuse(name, (args, kwargs))
        return func(blank_like(args[0], args[0].device), *args[1:], **(kwargs or {}))


def _misuse(name: str, arguments: Any) -> ConfigError:
    found = next(filter(is_placeholder, tree_leaves(arguments)), Placeholder)
    return ConfigError(f"`{name}` was used on {found._stands_for}")


@functools.cache
def _guarded_class(plain: type) -> type:
    return type(f"Placeholder{plain.__name__}", (Placeholder, plain), {"_plain_class": plain})


def _rebuild(plain: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Any:
    blank = blank_like(torch.empty(0, dtype=dtype, device="cpu"), device, shape)
    return make_subclass(_guarded_class(plain), blank, requires_grad)


def blank_like(tensor: torch.Tensor, device: torch.device, shape: torch.Size | None = None) -> torch.Tensor:
    """An unguarded tensor that takes no memory. It is NaN, for code that gets past a placeholder's guard."""
    value = math.nan if tensor.is_floating_point() else 0
    return torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape if shape is None else shape)


def is_placeholder(value: Any) -> bool:
    return isinstance(value, Placeholder)


def placeholder_like(tensor: torch.Tensor, device: torch.device | None = None, stands_for: str = WEIGHT) -> Any:
    """A new tensor without values. ``stands_for`` ends the sentence "`mul_` was used on ...", with the fix."""
    new: Any = make_subclass(_Detached, blank_like(tensor, device or tensor.device))
    new._stands_for = stands_for
    return new


def make_placeholder(
    parameter: torch.Tensor,
    device: torch.device | None = None,
    shape: torch.Size | None = None,
    stands_for: str | None = None,
) -> None:
    """Free a parameter's memory, and make any use of its values raise until ``restore``.

    Args:
        parameter: It keeps its identity and its hooks.
        device: The device that it is to report, if not its present one.
        shape: The same for its shape.
        stands_for: As for ``placeholder_like``.
    """
    drop_file_pages(parameter)
    with unguarded():
        parameter.grad = None
        parameter.data = blank_like(parameter, device or parameter.device, shape)
    if not is_placeholder(parameter):
        parameter.__class__ = _guarded_class(type(parameter))
    if stands_for:
        vars(parameter)["_stands_for"] = stands_for


def restore(parameter: Any, values: torch.Tensor) -> None:
    """``parameter.data = values``, after which a placeholder is the plain parameter again."""
    if is_placeholder(parameter):
        parameter.__class__ = parameter._plain_class
        vars(parameter).pop("_stands_for", None)
    parameter.data = values
