"""An accelerator that computes on the CPU, and notes how the code under test treats it.

It follows what PyTorch's source says of CUDA, and shows nothing of a real GPU's speed or kernels:

- A non-blocking copy into pinned memory arrives only once an event behind it has been reached.
  Until then that memory holds rubbish. The device reaches an event when it is waited for, or at
  `catch_up`.
- Any other read makes the host wait, and so may any copy from memory that is not pinned.
- A thread's device is 0 until it sets another, and a call to CUDA opens a context on that device.

To PyTorch's C++ these tensors are on the `meta` device, so nothing is registered for good.
"""

import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.syncs import needs_values

_COPIES = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


class FakeDevice:
    """Use it in a `with` block, on the thread that stands for the trainer's.

    Attributes:
        counts: The copies, as `async to host`, `blocking to host`, `pinned to device` and
            `pageable to device`. Also `event waits` by this thread, `float64` operators, and
            `operators on other threads`.
        contexts: The devices on which a context was opened.
        pinned: Each block of pinned memory that was ever allocated.
        events: A weak reference to each event.
    """

    def __init__(self, name="cuda:1"):
        self.device = torch.device(name)
        self.counts, self.contexts, self.pinned, self.events = Counter(), set(), [], []
        self.default_stream, self.is_capturing = FakeStream(), False
        self._streams = [self.default_stream]
        self._local = threading.local()

    def __enter__(self):
        self._thread, self._local.index = threading.current_thread(), self.device.index
        self._stack = stack = ExitStack()
        stack.enter_context(
            mock.patch.multiple(
                torch.cuda,
                Event=lambda blocking=False: FakeEvent(self),
                current_stream=self._current_stream,
                device=lambda device: self._setting("index", device.index),
                is_current_stream_capturing=lambda: self.is_capturing,
                stream=lambda stream: self._setting("stream", stream),
            )
        )
        stack.enter_context(self.on_this_thread())
        return self

    def __exit__(self, *error):
        self._stack.close()

    @contextmanager
    def on_this_thread(self):
        """Without this, another thread can use the device's tensors but make no new ones."""
        with _DeviceArguments(self), _Operators(self):
            yield

    def put(self, tensor):
        """A tensor that the trainer has on the device, which counts as no copy."""
        return TensorOnFakeDevice(tensor.detach().clone(), self)

    def new_stream(self):
        self._streams.append(FakeStream())
        return self._streams[-1]

    def catch_up(self):
        for stream in self._streams:
            stream.run(len(stream.queued))

    def call_cuda(self, waits=False):
        self.contexts.add(getattr(self._local, "index", 0))
        assert not (waits and self.is_capturing), "This would spoil the capture."
        if waits and threading.current_thread() is self._thread:
            self.counts["event waits"] += 1

    def pin(self, tensor):
        self.pinned.append(tensor.untyped_storage())
        return tensor

    def run(self, operator, args, kwargs):
        """Run an operator on the tensors' contents."""
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with _Operators(self):  # In inference mode, an operator such as `to` arrives whole.
                return operator.decompose(*args, **kwargs)
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        own = [each for each in given if isinstance(each, TensorOnFakeDevice)]
        target = kwargs.get("device")
        if not own and (target is None or target.type != "meta"):
            return operator(*args, **kwargs)
        if threading.current_thread() is not self._thread:
            self.counts["operators on other threads"] += 1
        stays = target is None or target.type == "meta"
        if operator in _COPIES:
            if self._copy_later(operator, args, kwargs, stays):
                return args[0]
        elif needs_values(operator, args, kwargs):
            self.counts["blocking to host"] += 1
        elif any(type(each) is not TensorOnFakeDevice and each.ndim for each in given):
            assert "index" in operator.__name__, f"{operator} has tensors on two devices."
            self.counts["pageable to device"] += 1

        contents = tree_map(lambda each: getattr(each, "contents", each), (args, kwargs))
        if target is not None:
            contents[1]["device"] = torch.device("cpu")
        result = operator(*contents[0], **contents[1])
        # An operator that writes to a tensor returns that very tensor.
        written = {id(getattr(each, "contents", each)): each for each in given}

        def wrap(each):
            if not isinstance(each, torch.Tensor) or not stays:
                return each
            self.counts.update(["float64"] if each.dtype == torch.float64 else [])
            if id(each) in written and operator._schema.is_mutable:
                return written[id(each)]
            is_view = operator.is_view and own  # A view is an inference tensor if its base is.
            with torch.inference_mode(own[0].is_inference() if is_view else each.is_inference()):
                return TensorOnFakeDevice(each, self)

        return tree_map(wrap, result)

    def _copy_later(self, operator, args, kwargs, stays):
        """Count a copy, and return whether it was left for its stream to make."""
        if operator is _COPIES[0]:
            source, to_device, non_blocking = args[0], stays, kwargs.get("non_blocking")
        else:
            source, non_blocking = args[1], args[2:] == (True,)
            to_device = isinstance(args[0], TensorOnFakeDevice)
        if isinstance(source, TensorOnFakeDevice) == to_device:
            return False
        if to_device:
            is_staged = non_blocking and self._is_pinned(source)
            self.counts["pinned to device" if is_staged else "pageable to device"] += 1
            return False
        if operator is _COPIES[0] or not (non_blocking and self._is_pinned(args[0])):
            self.counts["blocking to host"] += 1
            return False
        self.counts["async to host"] += 1
        destination = args[0].numpy()
        destination.fill(0x7F)
        self._current_stream().queued.append((destination, source.contents.numpy().copy()))
        return True

    def _is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(each.data_ptr() == address for each in self.pinned)

    def _current_stream(self, device=None):
        return getattr(self._local, "stream", None) or self.default_stream

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self._local, name, 0)
        setattr(self._local, name, value)
        try:
            yield
        finally:
            setattr(self._local, name, before)


class FakeStream:
    def __init__(self):
        self.queued, self.done = [], 0
        self._lock = threading.Lock()

    def run(self, until):
        with self._lock:
            for destination, values in self.queued[self.done : until]:
                destination[:] = values
            self.done = max(self.done, until)


class FakeEvent:
    def __init__(self, device):
        self._device = device
        device.events.append(weakref.ref(self))

    def record(self, stream):
        self._device.call_cuda()
        self._place = stream, len(stream.queued)

    def query(self):
        self._device.call_cuda()
        stream, position = self._place
        return stream.done >= position

    def synchronize(self):
        self._device.call_cuda(waits=True)
        stream, position = self._place
        stream.run(position)


class TensorOnFakeDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents, owner):
        tensor = cls._make_wrapper_subclass(
            cls,
            contents.shape,
            contents.stride(),
            contents.storage_offset(),
            dtype=contents.dtype,
            device="meta",
        )
        tensor.contents, tensor.owner = contents, owner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        own = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        return own.owner.run(operator, args, kwargs or {})

    device = property(lambda self: self.owner.device)
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_mps = property(lambda self: self.device.type == "mps")
    is_meta = False

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.contents} on {self.device}"


class _Operators(TorchDispatchMode):
    def __init__(self, owner):
        super().__init__()
        self._owner = owner

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self._owner.run(operator, args, kwargs or {})


class _DeviceArguments(TorchFunctionMode):
    """Keeps the device's name, and requests for pinned memory, from reaching PyTorch's C++."""

    def __init__(self, owner):
        super().__init__()
        self._owner = owner

    def __torch_function__(self, function, types, args=(), kwargs=None):
        owner, kwargs = self._owner, dict(kwargs or {})
        if kwargs.pop("pin_memory", False):
            return owner.pin(function(*args, **kwargs))
        if function in (torch.tensor, torch.as_tensor) and self._names_it(kwargs.get("device")):
            kwargs["device"] = None  # For `meta`, these would not even read their values.
            return function(*args, **kwargs).to("meta")
        args = ["meta" if self._names_it(each) else each for each in args]
        if self._names_it(kwargs.get("device")):
            kwargs["device"] = "meta"
        return function(*args, **kwargs)

    def _names_it(self, argument):
        return isinstance(argument, torch.device) and argument == self._owner.device
