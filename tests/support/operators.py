"""Record the operators that a call would start on an accelerator."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


class Operator(NamedTuple):
    """`name` has no trailing underscore. `dtype` is that of the result."""

    name: str
    dtype: torch.dtype | None
    arguments: tuple


def device_operators(work):
    """Run `work`, whose tensors are on the `meta` device, and list its operators there.

    Views and allocations are left out. A `cat` of mixed dtypes is listed once for each tensor,
    because CUDA copies those one by one.
    """
    found = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                with Recorder():  # In inference mode, an operator such as `to` arrives whole.
                    return operator.decompose(*args, **kwargs)
            result = operator(*args, **kwargs)
            name = operator.overloadpacket.__name__.removesuffix("_")
            tensors = [t for t in tree_leaves((result, args)) if isinstance(t, torch.Tensor)]
            if any(t.is_meta for t in tensors) and not operator.is_view and name not in _NO_WORK:
                is_mixed = name == "cat" and len({t.dtype for t in tensors}) > 1
                times = len(args[0]) if is_mixed else 1
                found.extend([Operator(name, tensors[0].dtype, args)] * times)
            return result

    with Recorder():
        work()
    return found
