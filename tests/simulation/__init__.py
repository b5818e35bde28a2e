"""A simulated CUDA card, for a machine that has none.

    pytest -m cuda                                     uses it where there is no card
    PYTHONPATH=tests python -m simulation train.py ... runs a script, or -m MODULE, on it

Its tensors hold CPU data, but torch's dispatcher takes them for CUDA tensors. So CUDA's autocast rules and autograd
apply, and mixing devices, calling .numpy() or filling the card raises as on a real one. It counts peak memory and
the times that the host waits, in `card`. SIMULATED_CUDA_COUNT, SIMULATED_CUDA_GB and SIMULATED_CUDA_CC describe it.

It shows nothing about speed, cuDNN's engines and workspaces, the allocator's fragmentation, NCCL or races.
It uses torch's private interfaces, and ONNX export fails under it.
"""

import torch


def install():
    """From now on this process has the card. It raises if the simulation does not work with this torch."""
    from simulation import driver

    if not torch.backends.cuda.is_built():
        raise RuntimeError("it needs a CUDA build of torch")
    driver.install()
    layer = torch.nn.Linear(2, 2).cuda()
    with torch.autocast("cuda", torch.float16):
        result = layer(torch.ones(1, 2).cuda())
    result.sum().backward()
    if result.dtype != torch.float16 or layer.bias.grad.tolist() != [1, 1]:
        raise RuntimeError("autocast or autograd gave a wrong result")
