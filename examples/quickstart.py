"""Run with: torchrun --nproc-per-node 2 examples/quickstart.py"""

import torch
import torch.distributed as dist

import crossdock

dist.init_process_group("gloo")
ex = crossdock.Exchange(dist.group.WORLD, num_experts=8)

x = torch.randn(16 + ex.rank, 64)  # ranks may have different numbers of tokens
weights, expert_ids = torch.randn(len(x), 8).softmax(1).topk(2)

got = ex.dispatch(x, expert_ids)  # got.rows is grouped by local expert
batches = torch.split(got.rows, got.counts.tolist())
outputs = torch.cat([rows * e for e, rows in zip(ex.local_experts, batches, strict=True)])  # expert e multiplies by e
y = ex.combine(outputs, got.route, weights)

torch.testing.assert_close(y, x * (weights * expert_ids).sum(1, keepdim=True))
print(f"rank {ex.rank}: sent {len(x)} tokens, received {len(got.rows)} rows, result correct")
dist.destroy_process_group()
