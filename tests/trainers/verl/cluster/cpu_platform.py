"""Makes verl's FSDP engine run on the CPU. verl loads it through `VERL_USE_EXTERNAL_MODULES`."""

import contextlib
import functools
import sys

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


def _nothing(*args, **kwargs):
    return None


class CpuDevice:
    """`torch.cpu`, with the functions that verl expects of `torch.cuda`. It reports no memory."""

    empty_cache = ipc_collect = reset_peak_memory_stats = manual_seed = _nothing
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def memory_allocated(self, device=None):
        return 0

    memory_reserved = max_memory_allocated = max_memory_reserved = memory_allocated

    def mem_get_info(self, device=None):
        return 0, 0

    def get_device_name(self, device=None):
        return "CPU"


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = CpuDevice()
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


def _on_gloo(init_process_group):
    @functools.wraps(init_process_group)
    def init(backend=None, **options):
        return init_process_group("gloo", **options)

    return init


def _install():
    sys.modules["trl"] = None  # verl needs none, but fails beside a recent one.
    set_platform(CpuPlatform())
    torch.distributed.init_process_group = _on_gloo(torch.distributed.init_process_group)

    from verl.utils import fsdp_utils  # It must find the platform set.

    # transformers 5.27 can't load a model under the context that verl gives to ranks above 0.
    fsdp_utils.get_init_weight_context_manager = lambda **_: contextlib.nullcontext


_install()
