"""Causal attention over one long sequence, sharded across GPUs: torchrun --nproc-per-node 8 examples/ring_attention.py

With no GPU it runs a short sequence on the CPU, over gloo.
"""

import os

import torch
import torch.distributed as dist

import fa3


def main() -> None:
    on_gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    length = (8192 if on_gpus else 128) * dist.get_world_size()

    torch.manual_seed(0)  # every rank makes the whole sequence here, only so that it can check its share
    whole = [torch.randn(1, length, 8, 128).to(device, torch.bfloat16).requires_grad_() for _ in range(3)]
    own = fa3.distributed.zigzag_indices(length).to(device)
    q, k, v = (tensor.detach()[:, own].requires_grad_() for tensor in whole)
    fa3.distributed.ring_attention(q, k, v, causal=True).float().square().sum().backward()

    fa3.forward(whole[0], whole[1], whole[2], causal=True).float().square().sum().backward()
    assert k.grad is not None and whole[1].grad is not None
    error = (k.grad - whole[1].grad[:, own]).float().norm() / k.grad.float().norm()
    print(f"Rank {dist.get_rank()}: dK is within {error:.4f} of one device's")
    dist.destroy_process_group()
    if not error < 0.01:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
