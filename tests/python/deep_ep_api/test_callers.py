"""The calls that Megatron, vLLM, SGLang and torchtitan make, as a layer that is checked forward and backward.

Expert e multiplies by 1 + e mod 4. All values are small multiples of a quarter, so every sum is exact in BF16.
"""

import inspect
import json
import threading

import pytest
import torch
import torch.fx.experimental.symbolic_shapes  # Autograd would import this in every rank, which takes seconds.

import deep_ep
from deep_ep.hybrid_ep_buffer import indices_to_map
from deep_ep.utils import EventHandle, EventOverlap

from .reference import Case, name_of, quantize, same, up

HIDDEN, EXPERTS, TOPK = 512, 8, 3


class Batch:
    def __init__(self, world, tokens=5, seed=0, only=None):
        """`only` gives every token the same ids."""
        case = Case([tokens] * world.size, HIDDEN, EXPERTS, TOPK, seed)
        random = torch.Generator().manual_seed(seed)
        self.world, self.local = world, EXPERTS // world.size
        self.x = case.mine(torch.randint(-2, 3, case.x.shape, generator=random).bfloat16(), world)
        self.weights = case.mine(torch.randint(1, 4, case.ids.shape, generator=random).float() / 4, world)
        self.ids = case.mine(case.ids if only is None else torch.tensor(only).expand_as(case.ids), world)
        # Only a few columns have a gradient, so that the weights' gradients stay exact too.
        self.grad = torch.zeros_like(self.x)
        self.grad[:, :4] = case.mine(torch.randint(-1, 2, (len(case.x), 4), generator=random).bfloat16(), world)

    def gains(self, local_ids):
        return torch.where(local_ids >= 0, 1 + (local_ids + self.world.rank * self.local) % 4, 0)

    def plain_experts(self, rows, local_ids, weights):
        return (rows.float() * torch.where(local_ids >= 0, self.gains(local_ids) * weights, 0).sum(1, True)).bfloat16()

    def expanded_experts(self, rows, ends, weights):
        """Rows up to `ends[e]` are expert e's, or a gap before it."""
        local_ids = torch.bucketize(
            torch.arange(len(rows), device=rows.device), ends.to(rows.device).long(), right=True
        )
        return (rows.float() * (self.gains(local_ids) * weights).unsqueeze(1)).bfloat16()

    def alone(self, x, weights):
        return (x.float() * torch.where(self.ids >= 0, (1 + self.ids % 4) * weights, 0).sum(1, True)).bfloat16()

    def check(self, y):
        assert y.dtype == torch.bfloat16 and torch.equal(y, self.alone(self.x, self.weights))

    def check_training(self, layer):
        gradients = []
        for each in (layer, self.alone):
            x, weights = self.x.clone().requires_grad_(), self.weights.clone().requires_grad_()
            y = each(x, weights)
            self.check(y)
            gradients.append(torch.autograd.grad(y, (x, weights), self.grad))
        assert all(torch.equal(a, b) for a, b in zip(*gradients, strict=True))

    def fp8(self, ue8m0=False):
        return tuple(part.to(self.x.device) for part in quantize(self.x.cpu(), True, ue8m0))


def widened(data, scales):
    if scales.dtype == torch.int32:
        scales = 2.0 ** (torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], -1).flatten(-2) - 127).float()
    return data.float() * scales.repeat_interleave(128, dim=-1)


class Linear(torch.autograd.Function):
    """Pairs a call with its transpose, as every framework does with dispatch and combine."""

    @staticmethod
    def forward(ctx, forward, backward, *inputs):
        ctx.transpose = backward
        return forward(*inputs)

    @staticmethod
    def backward(ctx, *grads):
        results = ctx.transpose(*(grad.contiguous() for grad in grads))
        return None, None, *(results if isinstance(results, tuple) else [results])


def train(batch, dispatch, combine, experts):
    """`dispatch(x, weights, handle)` returns (rows, weights, handle, counts or ids), and `combine` (rows, weights)."""

    def layer(x, weights):
        saved = {}

        def send(x, weights):
            rows, weights, saved["handle"], saved["extra"] = dispatch(x, weights, None)
            return rows, weights

        rows, weights = Linear.apply(send, lambda rows, weights: combine(rows, weights, saved["handle"]), x, weights)
        # Callers overwrite what they receive.
        outputs = experts(rows.mul_(1), saved["extra"], weights.mul_(1))
        return Linear.apply(
            lambda rows: combine(rows, None, saved["handle"])[0],
            lambda grad: dispatch(grad, None, saved["handle"])[0],
            outputs,
        )

    batch.check_training(layer)


def batches(world):
    """The second is larger, and in the third only rank 0 receives."""
    return [Batch(world), Batch(world, 70, seed=1), Batch(world, only=[0, 1, -1])]


def megatron(world):
    buffers = []

    def buffer_for(x):
        configs = deep_ep.Buffer.get_dispatch_config(world.size), deep_ep.Buffer.get_combine_config(world.size)
        # A growing margin makes every call build a buffer newer than its handle's.
        row = x.shape[1] * 2 + len(buffers)
        nvl = max(config.get_nvl_buffer_size_hint(row, world.size) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(row, world.size) for config in configs)
        last = buffers[-1] if buffers else None
        assert not last or (last.group == world.group and last.num_nvl_bytes < nvl and last.num_rdma_bytes == rdma == 0)
        buffers[:] = [None] * len(buffers) + [deep_ep.Buffer(world.group, nvl, rdma)]
        return buffers[-1]

    def flags(event=None):
        event = event or EventOverlap(EventHandle())
        return {"previous_event": event, "async_finish": True, "allocate_on_comm_stream": True}

    def dispatch(x, weights, handle):
        buffer = buffer_for(x)
        if handle is None:
            *layout, in_rank, event = buffer.get_dispatch_layout(batch.ids, EXPERTS, **flags())
            got = buffer.dispatch(x, None, *layout[:2], in_rank, layout[2], batch.ids, weights, **flags(event))
            got[5].current_stream_wait()
            assert got[3] == [int((got[1] == expert).sum()) for expert in range(batch.local)]
        else:
            got = buffer.dispatch(x, handle=handle, **flags())
            got[5].current_stream_wait()
        return got[0], got[2], got[4], got[1]

    def combine(rows, weights, handle):
        sums, weights, event = buffer_for(rows).combine(rows, handle, topk_weights=weights, **flags())
        event.current_stream_wait()
        return sums, weights

    deep_ep.Buffer.set_num_sms(32)
    assert deep_ep.Buffer.num_sms == 32 and deep_ep.Buffer.is_sm90_compiled()
    for batch in batches(world):
        train(batch, dispatch, combine, batch.plain_experts)


def v2_calls(batch, buffer_for, wait, **options):
    def flags():
        event = deep_ep.ElasticBuffer.capture()
        return {"previous_event": event, "async_with_compute_stream": True, "allocate_on_comm_stream": True}

    def dispatch(x, weights, handle):
        if handle is None:
            got = buffer_for(x).dispatch(x, batch.ids, weights, num_experts=EXPERTS, **options, **flags())
        else:
            expand = handle.do_expand
            got = buffer_for(x).dispatch(x, handle=handle, num_sms=handle.num_sms, do_expand=expand, **flags())
        wait(got[4])
        if got[3].do_expand:
            return got[0], got[2], got[3], got[3].psum_num_recv_tokens_per_expert
        assert got[3].num_recv_tokens_per_expert_list == [int((got[1] == e).sum()) for e in range(batch.local)]
        return got[0], got[2], got[3], got[1]

    def combine(rows, weights, handle):
        sums, weights, event = buffer_for(batch.x).combine(rows, handle, weights, num_sms=handle.num_sms, **flags())
        wait(event)
        return sums, weights

    return dispatch, combine


def growing_buffer(world, **options):
    buffers = []

    def buffer_for(x):
        hint = deep_ep.ElasticBuffer.get_buffer_size_hint(world.group, len(x), HIDDEN, num_topk=TOPK)
        last = buffers[0] if buffers else None
        if not last or last.group != world.group or last.num_bytes < hint or last.num_max_tokens_per_rank < len(x):
            if last and last.explicitly_destroy:
                last.destroy()
            buffers[:] = [deep_ep.ElasticBuffer(world.group, hint, num_max_tokens_per_rank=len(x), **options)]
        return buffers[0]

    return buffer_for


def megatron_v2(world):
    buffer_for = growing_buffer(world)
    for batch in batches(world):
        calls = v2_calls(batch, buffer_for, EventOverlap.current_stream_wait, num_max_tokens_per_rank=len(batch.x))
        train(batch, *calls, batch.plain_experts)


def megatron_pr_4632(world):
    deep_ep.ElasticBuffer.set_num_sms(20)
    buffer = deep_ep.ElasticBuffer(world.group, num_max_tokens_per_rank=8192, hidden=7168, num_topk=8)
    buffer.num_nvl_bytes = buffer.num_rdma_bytes = 0
    for batch in batches(world):
        calls = v2_calls(batch, lambda _: buffer, lambda event: EventOverlap(event).current_stream_wait())
        train(batch, *calls, batch.plain_experts)


def torchtitan(world):
    buffer_for = growing_buffer(world, explicitly_destroy=True)
    for batch in batches(world):
        sms = buffer_for(batch.x).get_theoretical_num_sms(EXPERTS, TOPK)
        wait = EventOverlap.current_stream_wait
        train(batch, *v2_calls(batch, buffer_for, wait, num_sms=sms), batch.plain_experts)
        calls = v2_calls(batch, buffer_for, wait, num_sms=sms, do_expand=True, do_cpu_sync=False)
        train(batch, *calls, batch.expanded_experts)
    buffer_for(batch.x).destroy()


def hybrid(world):
    """Megatron's blocking calls, and torchtitan's non-blocking ones."""
    assert "fuse_permute_dispatch" in inspect.signature(deep_ep.HybridEPBuffer.dispatch_with_permute).parameters
    sizes = {"hidden_dim": HIDDEN, "max_num_of_tokens_per_rank": 5, "num_local_experts": EXPERTS // world.size}
    tuning = dict.fromkeys(["num_sms_dispatch_api", "num_sms_combine_api", "num_sms_preprocessing_api"], 16)
    tuning |= dict.fromkeys(["num_blocks_permute", "num_blocks_unpermute"], 16)
    tuning |= dict.fromkeys(["load_cached_kernels", "use_shared_buffer", "enable_custom_allgather"], True)
    buffer = deep_ep.HybridEPBuffer(group=world.group, use_fp8=False, **sizes, **tuning)
    assert (
        buffer.group is world.group and buffer.configurer.buffer_config.num_of_experts_per_rank == EXPERTS // world.size
    )
    rows = {}

    def dispatch(x, weights, handle):
        if handle is not None:
            return buffer.dispatch_with_permute(hidden=x, handle=handle, pad_multiple=16, num_permuted_tokens=rows["n"])
        routing_map, probs = indices_to_map(batch.ids, weights, len(x), EXPERTS)
        tokens, probs, _, counts, handle = buffer.dispatch_with_permute(
            hidden=x,
            routing_map=routing_map,
            probs=probs,
            scaling_factor=None,
            num_of_experts_per_rank=batch.local,
            pad_multiple=16,
            num_permuted_tokens=limit,
            non_blocking=limit is not None,
            fuse_permute_dispatch=True,
        )
        assert not handle[-1]
        rows["n"] = limit or counts.sum()
        return tokens, probs, handle, counts.cumsum(0)

    def combine(tokens, probs, handle):
        sums, probs = buffer.combine_with_unpermute(hidden=tokens, probs=probs, handle=handle, fuse_unpermute_combine=1)
        return sums, None if probs is None else probs.gather(1, batch.ids.clamp(min=0)) * (batch.ids >= 0)

    for batch in batches(world):
        for limit in (None, up(len(batch.x) * world.size * TOPK, 16) + 64):  # noqa: B007
            train(batch, dispatch, combine, batch.expanded_experts)


def serve_normal(batch, buffer, **options):
    """Returns the second half, so that two batches can interleave."""
    previous = buffer.capture()
    *layout, in_rank, event = buffer.get_dispatch_layout(batch.ids, EXPERTS, previous, True, True)
    recv_x, ids, weights, counts, handle, event = buffer.dispatch(
        batch.fp8(), None, *layout[:2], in_rank, layout[2], batch.ids, batch.weights, 128,
        previous_event=event, async_finish=True, allocate_on_comm_stream=True, **options,
    )  # fmt: skip

    def finish():
        assert event.event is not None and all(count % 128 == 0 for count in counts)
        event.current_stream_wait()
        outputs = batch.plain_experts(widened(*recv_x), ids, weights)
        ids.fill_(EXPERTS - 1)
        y, _, done = buffer.combine(outputs, handle, None, async_finish=True, **options)
        with done:
            pass
        batch.check(y)

    return finish


def serve_low_latency(batch, buffer, out=None):
    recv_x, _, handle, _, hook = buffer.low_latency_dispatch(
        batch.x, batch.ids, 70, EXPERTS, use_fp8=True, round_scale=True, use_ue8m0=True, return_recv_hook=True
    )

    def finish():
        hook()
        gains = batch.gains(torch.arange(batch.local, device=batch.x.device)).view(-1, 1, 1)
        outputs = (widened(*recv_x) * gains).bfloat16()
        y, _, done = buffer.low_latency_combine(
            outputs, batch.ids, batch.weights, handle, return_recv_hook=True, out=out
        )
        done()
        batch.check(y if out is None else out)

    return finish


def in_two_threads(first, second):
    """As vLLM's micro-batches do: each thread sends, and finishes after the other has had its turn."""
    turns, errors = [threading.Event() for _ in range(5)], []

    def run(start, offset):
        try:
            with torch.inference_mode():
                turns[offset].wait()
                finish = start()
                turns[offset + 1].set()
                turns[offset + 2].wait()
                finish()
                turns[offset + 3].set()
        except BaseException as error:
            errors.append(error)
            for turn in turns:
                turn.set()

    threads = [threading.Thread(target=run, args=(start, offset)) for offset, start in enumerate((first, second))]
    for thread in threads:
        thread.start()
    turns[0].set()
    for thread in threads:
        thread.join()
    assert not errors


def vllm_v1(world):
    deep_ep.Buffer.set_num_sms(20)
    normal = deep_ep.Buffer(group=world.group, num_nvl_bytes=1 << 30, num_qps_per_rank=1, explicitly_destroy=True)
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(70, HIDDEN, world.size, EXPERTS)
    fast = deep_ep.Buffer(world.group, 0, hint, low_latency_mode=True, allow_mnnvl=False, explicitly_destroy=True)
    a, b, c = batches(world)
    in_two_threads(lambda: serve_normal(a, normal), lambda: serve_normal(c, normal))
    normal.destroy()
    in_two_threads(*(lambda each=each: serve_low_latency(each, fast, torch.empty_like(each.x)) for each in (b, c)))
    fast.destroy()


def sglang_v1(world):
    config = deep_ep.Config(**json.loads('{"num_sms": 24, "num_max_nvl_chunked_send_tokens": 16}'))
    nvl = config.get_nvl_buffer_size_hint(HIDDEN * 2, world.size)
    rdma = deep_ep.Buffer.get_low_latency_rdma_size_hint(70, HIDDEN, world.size, EXPERTS)
    buffer = deep_ep.Buffer(world.group, nvl, rdma, low_latency_mode=True, num_qps_per_rank=deep_ep.Buffer.num_sms)
    assert buffer.group_size == world.size and buffer.low_latency_mode
    for batch in batches(world):
        serve_normal(batch, buffer, config=config)()
        buffer.clean_low_latency_buffer(70, HIDDEN, EXPERTS)
        serve_low_latency(batch, buffer)()


def serve_v2(batch, buffer, scales, **options):
    recv_x, ids, weights, handle, event = buffer.dispatch(scales, batch.ids, batch.weights, None, EXPERTS, **options)
    assert event.event is None
    rows = widened(*recv_x)
    if handle.do_expand:
        ends = handle.psum_num_recv_tokens_per_expert
        assert len(handle.num_recv_tokens_per_expert_list) == (batch.local if options["do_cpu_sync"] else 0)
        outputs = batch.expanded_experts(rows, ends, weights)
    else:
        received = handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        same((ids >= 0).any(1), (torch.arange(len(ids), device=ids.device) < received).cpu())
        outputs = batch.plain_experts(rows, ids, weights)
    y, _, event = buffer.combine(outputs, handle, async_with_compute_stream=True, allocate_on_comm_stream=True)
    assert event.event is not None
    event.current_stream_wait()
    batch.check(y)


def vllm_v2(world):
    buffer = deep_ep.ElasticBuffer(
        world.group, None, 0, 128, HIDDEN, TOPK, True, allow_multiple_reduction=False, explicitly_destroy=True
    )
    sms = buffer.get_theoretical_num_sms(EXPERTS, TOPK)
    for batch in batches(world):
        serve_v2(batch, buffer, batch.fp8(), num_sms=sms, do_expand=True, do_cpu_sync=True)
        most = 1 << (len(batch.x) - 1).bit_length()
        serve_v2(batch, buffer, batch.fp8(), num_max_tokens_per_rank=most, do_expand=False, do_cpu_sync=False)
    buffer.destroy()


def sglang_v2(world):
    buffer = deep_ep.ElasticBuffer(world.group, num_max_tokens_per_rank=70, hidden=HIDDEN, use_fp8_dispatch=True)
    assert buffer.num_bytes > 0
    sms = buffer.get_theoretical_num_sms(EXPERTS, TOPK)
    options = {"num_sms": sms, "num_qps": buffer.get_theoretical_num_qps(sms), "use_tma_aligned_col_major_sf": True}
    for batch in batches(world):
        for expand in (False, True):
            layout = {"expert_alignment": 128, "do_expand": expand, "do_cpu_sync": not expand}
            serve_v2(batch, buffer, batch.fp8(ue8m0=True), **layout, **options)


def serving(world, caller):
    torch.set_default_dtype(torch.bfloat16)
    with torch.inference_mode():
        caller(world)


@pytest.mark.parametrize("nodes", [[2], [2, 2]], ids=name_of)
@pytest.mark.parametrize("caller", [megatron, megatron_v2, megatron_pr_4632, torchtitan, hybrid])
def test_training(run_ranks, device, nodes, caller):
    run_ranks(caller, sum(nodes), nodes=nodes)


@pytest.mark.parametrize("nodes", [[2], [2, 2]], ids=name_of)
@pytest.mark.parametrize("caller", [vllm_v1, sglang_v1, vllm_v2, sglang_v2])
def test_serving(run_ranks, device, nodes, caller):
    run_ranks(serving, sum(nodes), caller, nodes=nodes)
