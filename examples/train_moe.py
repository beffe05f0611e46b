"""Fits a small expert-parallel model to a made-up function, on GPUs if every rank can have one.

Run with: torchrun --nproc-per-node 2 examples/train_moe.py
"""

import os

import torch
import torch.distributed as dist

import crossdock

HIDDEN, TOKENS, STEPS = 32, 128, 100

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

exchange = crossdock.Exchange(dist.group.WORLD, num_experts=8, device=device)
layer = crossdock.nn.MoE(exchange, HIDDEN, intermediate_size=64, top_k=2, seed=0, device=device)
crossdock.nn.broadcast_parameters(layer)  # for models with more than this layer, which its seed makes alike already
optimizer = torch.optim.AdamW(layer.parameters(), lr=0.01)

torch.manual_seed(exchange.rank)  # each rank has data of its own
for step in range(STEPS + 1):
    x = torch.randn(TOKENS, HIDDEN, device=device)
    y, aux_loss = layer(x, return_aux_loss=True)
    loss = (y - x.roll(1, dims=1).tanh()).square().mean()
    (loss + aux_loss).backward()
    crossdock.nn.average_gradients(layer)
    optimizer.step()
    optimizer.zero_grad()
    if exchange.rank == 0 and step % 20 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")

state = crossdock.nn.full_state_dict(layer)  # loads on any number of ranks, with load_full_state_dict
if exchange.rank == 0:
    print({name: tuple(tensor.shape) for name, tensor in state.items()})
dist.destroy_process_group()
