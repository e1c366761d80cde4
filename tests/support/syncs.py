"""Count, on the CPU, the operations that would make this thread wait for a GPU."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "index_put_"}


def host_syncs(work):
    """Run `work`, and count its reads of a tensor's values by operation."""
    counts = Counter()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if needs_values(operator, args, kwargs or {}):
                counts[operator.overloadpacket.__name__] += 1
            return operator(*args, **kwargs or {})

    class Copies(TorchFunctionMode):
        """On the CPU these reach no operator. `numpy` is not one: on a GPU it raises."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            named = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, str)]
            if name in ("tolist", "cpu") or (name == "to" and "cpu" in named):
                counts[name] += 1
            return function(*args, **kwargs or {})

    with Operators(), Copies():
        work()
    return dict(counts)


def needs_values(operator, args, kwargs):
    if operator.overloadpacket.__name__ in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_NEED_VALUES.intersection(operator.tags)) and kwargs.get("output_size") is None
