"""What torch does above the dispatcher, or by asking the CUDA driver."""

import threading
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from simulation.dispatch import Factories
from simulation.memory import card

NAME = "Simulated card"


class Generator(torch.Generator):
    """A CPU generator that remembers which kind of device it was made for."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.kind = torch.device(device).type
        return self


@torch.no_grad()
def backward(loss):
    """Autograd's engine asks the driver for streams, so the graph is walked here, newest node first."""
    pending = {loss.grad_fn: {loss.output_nr: torch.ones_like(loss)}}
    while pending:
        node = max(pending, key=lambda node: node._sequence_nr())
        given = pending.pop(node)
        gradients = getattr(node, "apply", node)(*map(given.get, range(len(node._input_metadata))))
        gradients = gradients if isinstance(gradients, tuple) else [gradients]
        for (parent, slot), gradient in zip(node.next_functions, gradients, strict=False):
            if parent and gradient is not None:
                wanted, sums = parent._input_metadata[slot], pending.setdefault(parent, {})
                sums[slot] = gradient.sum_to_size(wanted.shape).to(wanted.dtype) + sums.get(slot, 0)


def _as_index(part):
    is_sequence = isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim)
    return torch.as_tensor(part) if is_sequence else part


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kind = torch.device(kwargs.get("device") or "cpu").type
        if getattr(kwargs.get("generator"), "kind", kind) != kind:
            raise RuntimeError(f"Expected a '{kind}' device type for generator")
        if function is torch.tensor and kind == "cuda":
            device = kwargs.pop("device")
            return function(*args, **kwargs).to(device)
        if function is torch.Tensor.backward and args[0].is_cuda:
            return backward(args[0])
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_cuda:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (args[0], tuple(map(_as_index, parts)), *args[2:])
        if function is torch.nn.functional.scaled_dot_product_attention and args[0].is_cuda:
            # Like a card's fused kernels, this one never holds the matrix of all pairs of tokens.
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)[0]
        return function(*args, **kwargs)


def _nothing(*args, **kwargs):
    pass


def _properties(device=None):
    return SimpleNamespace(name=NAME, major=card.capability[0], minor=card.capability[1], total_memory=card.total)


def install():
    import torch._dynamo  # it lists torch.cuda's functions on first use, and would reject the stand-ins

    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    vars(torch.cuda).update(
        dict.fromkeys(["_lazy_init", "init", "empty_cache", "manual_seed_all", "set_rng_state_all"], _nothing),
        is_available=lambda: True,
        device_count=lambda: card.count,
        current_device=lambda: card.current,
        set_device=lambda device: setattr(card.thread, "index", torch.device(device).index),
        get_device_properties=_properties,
        get_device_capability=lambda device=None: card.capability,
        get_device_name=lambda device=None: NAME,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: including_emulation or card.capability[0] >= 8,
        get_rng_state_all=list,
        mem_get_info=lambda device=None: (card.total - card.live, card.total),
        memory_allocated=lambda device=None: card.live,
        memory_reserved=lambda device=None: card.live,
        max_memory_allocated=lambda device=None: card.peak,
        reset_peak_memory_stats=lambda device=None: setattr(card, "peak", card.live),
        utilization=lambda device=None: float("nan"),
        synchronize=lambda device=None: card.wait("synchronize"),
        set_sync_debug_mode=lambda mode: setattr(card, "forbids_waits", mode == "error"),
    )
    torch._C._cuda_clearCublasWorkspaces, torch.Generator = _nothing, Generator
    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_overwrite_module_params_on_conversion(True)

    def run_with_the_card(thread, run=threading.Thread.run):  # torch's modes belong to one thread
        with Functions(), Factories():
            run(thread)

    Functions().__enter__()
    Factories().__enter__()
    threading.Thread.run = run_with_the_card
