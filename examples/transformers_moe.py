"""Teaches a small Qwen3-MoE to count with its experts sharded, saves it, loads it again and generates.

Run with: torchrun --nproc-per-node 2 examples/transformers_moe.py [FOLDER]
"""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import crossdock.hf

NUMBERS, STEPS = 32, 40
folder = sys.argv[1] if len(sys.argv) > 1 else "build/counting-moe"

dist.init_process_group("gloo")
rank = dist.get_rank()

config = Qwen3MoeConfig(
    vocab_size=NUMBERS,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
)
torch.manual_seed(0)  # all ranks start from the same weights
model = crossdock.hf.shard_experts(AutoModelForCausalLM.from_config(config))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)

torch.manual_seed(rank)  # each rank has data of its own
for step in range(STEPS + 1):
    ids = (torch.randint(NUMBERS, (8, 1)) + torch.arange(12)) % NUMBERS
    loss = model(ids, labels=ids).loss
    loss.backward()
    crossdock.nn.average_gradients(model)
    crossdock.nn.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 10 == 0:
        print(f"step {step:2}: loss {loss.item():.3f}")

model.save_pretrained(folder)  # on all ranks; the result loads on any number of them, and in plain Transformers
model = crossdock.hf.from_pretrained(folder)

prompt = torch.tensor([[rank, rank + 1]]) % NUMBERS
text = model.generate(prompt, max_new_tokens=4 + 3 * rank)  # ranks finish at different times
print(f"rank {rank} has experts {crossdock.hf.exchange_of(model).local_experts} and counts {text[0].tolist()}")
dist.destroy_process_group()
