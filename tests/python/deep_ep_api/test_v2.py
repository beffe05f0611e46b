"""ElasticBuffer and EPBuffer: every result and handle field, in every combination of modes."""

import contextlib
import itertools

import pytest
import torch

import deep_ep

from .reference import CLUSTERS, Case, ints, name_of, quantize, same, uneven_batches, up


class Expected:
    """One rank's results for one case and alignment, worked out once for all modes."""

    def __init__(self, case, world, buffer, node_ranks, alignment, max_tokens):
        self.case, self.world, self.buffer, self.alignment, self.max_tokens = case, world, buffer, alignment, max_tokens
        rank = world.rank
        self.received, self.local_ids, self.counts = case.received(rank), case.local_ids(rank), case.counts(rank)
        self.layout = case.expanded(rank, alignment)
        self.real = [row for row, pair in enumerate(self.layout) if pair]
        self.gaps = [row for row, pair in enumerate(self.layout) if not pair]
        self.pairs = [pair for pair in self.layout if pair]
        local, tokens = len(self.counts), world.size * max_tokens
        worst = up(tokens * min(case.topk, local) + (alignment - 1) * local, alignment)
        self.rows = {True: (len(self.received), len(self.layout)), False: (tokens, worst)}
        self.scaleup = node_ranks if buffer.allow_hybrid_mode else world.size
        hybrid = node_ranks if self.scaleup < world.size else None
        self.sums = {
            (expand, biases): case.combined(
                rank, lambda token, e=expand: case.v2_terms(token, e, buffer.allow_multiple_reduction, hybrid), biases
            )
            for expand in (False, True)
            for biases in range(3)
        }
        self.outputs = case.plain_outputs(rank, tokens), case.expanded_outputs(self.layout, worst)

    def check_rows(self, results, payload, expand, synced, column_major):
        recv_x, recv_ids, recv_weights = results[:3]
        rows = self.rows[synced][expand]
        places = self.real if expand else list(range(len(self.received)))
        tokens = [token for token, _ in self.pairs] if expand else self.received
        assert isinstance(recv_x, tuple) == (len(payload) == 2)
        for got, sent in zip(recv_x if len(payload) == 2 else [recv_x], payload, strict=True):
            assert (got.dtype, got.shape, got.device) == (sent.dtype, (rows, sent.shape[1]), self.world.device)
            same(got[places], sent[tokens])
            assert not (expand and got[self.gaps].float().any())
        if len(payload) == 2 and rows:
            assert recv_x[0].is_contiguous()
            assert recv_x[1].stride() == ((1, up(rows, 4)) if column_major else (payload[1].shape[1], 1))
        if expand:
            weights = torch.zeros(rows)
            weights[self.real] = torch.tensor([self.case.weights[pair] for pair in self.pairs])
            assert recv_ids is None
        else:
            tail = (0, 0, 0, rows - len(tokens))
            weights = torch.nn.functional.pad(self.case.weights[tokens], tail)
            same(recv_ids, torch.nn.functional.pad(self.local_ids, tail, value=-1))
        same(recv_weights, weights)

    def check_handle(self, handle, expand, synced):
        case, rank, topk = self.case, self.world.rank, self.case.topk
        scalars = handle.do_expand, handle.num_experts, handle.expert_alignment, handle.num_max_tokens_per_rank
        assert scalars == (expand, case.experts, self.alignment, self.max_tokens)
        assert handle.num_sms > 0
        assert (handle.num_recv_tokens, handle.num_expanded_tokens) == self.rows[synced]
        aligned = [up(count, self.alignment) for count in self.counts]
        assert handle.num_recv_tokens_per_expert_list == (aligned if synced else [])
        same(handle.num_unaligned_recv_tokens_per_expert, ints(self.counts))
        ends = [sum(aligned[:e]) + (self.counts[e] if expand else aligned[e]) for e in range(len(aligned))]
        same(handle.psum_num_recv_tokens_per_expert, ints(ends))
        buckets = [case.sources[token][0] % self.scaleup for token in self.received]
        totals = [sum(bucket <= last for bucket in buckets) for last in range(self.scaleup)]
        same(handle.psum_num_recv_tokens_per_scaleup_rank, ints(totals))

        metadata = [[-1] * (topk + 2) for _ in range(self.rows[synced][0])]
        for row, token in zip(metadata, self.received, strict=False):
            source, index = case.sources[token]
            slots = [slot for slot, owner in enumerate(case.ranks_of(token)) if owner == rank]
            row[:2] = source * self.max_tokens + index, source * topk + slots[-1]
            for slot in slots:
                row[2 + slot] = self.layout.index((token, slot))
        metadata = ints(metadata, len(metadata), topk + 2)
        columns = topk + 2 if expand else 2
        assert handle.recv_src_metadata.shape == metadata.shape
        same(handle.recv_src_metadata[:, :columns], metadata[:, :columns])
        assert handle.dst_buffer_slot_idx.shape == (case.tokens[rank], topk)
        assert handle.token_metadata_at_forward is None and handle.channel_linked_list is None

    def check_combine(self, results, expand, biases):
        same(results[0], self.sums[expand, biases])
        span = list(self.case.span(self.world.rank))
        same(results[1], self.case.weights.masked_fill(self.case.ids < 0, 0)[span])


def settled(results, asynchronous):
    event = results[-1]
    assert isinstance(event, deep_ep.EventOverlap) and (event.event is not None) == bool(asynchronous)
    if asynchronous:
        event.current_stream_wait()
    return results


def payloads_of(case):
    """BF16; FP8 with row-major FP32 scales; FP8 with column-major UE8M0 words."""
    values, words = quantize(case.x, round_scale=True, ue8m0=True)
    return [(case.x,), quantize(case.x), (values, torch.cat([words, ~words], 1).t().contiguous().t())]


def round_trip(expected, payload, synced, copy=True, biases=0, previous=False, asynchronous=False, allocate=False):
    case, world, buffer = expected.case, expected.world, expected.buffer
    x = tuple(case.mine(part, world) for part in payload)
    column_major = len(x) == 2 and x[1].dtype == torch.int32
    x = x if len(x) == 2 else x[0]
    ids, weights = case.mine(case.ids, world), case.mine(case.weights, world)
    bias = [None, case.mine(case.biases[0], world), tuple(case.mine(each, world) for each in case.biases)][biases]
    stats = torch.full((len(expected.counts),), 5, dtype=torch.int32, device=world.device)

    def call(method, *args, **kwargs):
        event = buffer.capture() if previous else None
        flags = {"async_with_compute_stream": asynchronous, "allocate_on_comm_stream": allocate}
        return settled(method(*args, **kwargs, previous_event=event, **flags), asynchronous)

    for expand in (False, True):
        layout = {"do_expand": expand, "use_tma_aligned_col_major_sf": column_major}
        sizes = case.experts, expected.max_tokens, expected.alignment
        first = call(buffer.dispatch, x, ids, weights, stats, *sizes, do_handle_copy=copy, do_cpu_sync=synced, **layout)
        expected.check_rows(first, payload, expand, synced, column_major)
        handle = first[3]
        if not expand:
            first[1].fill_(7)  # As vLLM does.
        expected.check_handle(handle, expand, synced)
        same(handle.topk_idx, ids.cpu())
        assert (handle.topk_idx is ids) != bool(copy) and (
            handle.topk_idx.data_ptr() != ids.data_ptr() or not copy or not len(ids)
        )

        again = call(buffer.dispatch, x, topk_weights=weights, handle=handle, do_zero_padding=expand, **layout)
        assert again[3] is handle
        expected.check_rows(again, payload, expand, synced, column_major)

        outputs = expected.outputs[expand][: expected.rows[synced][expand]].to(world.device)
        expected.check_combine(call(buffer.combine, outputs, handle, first[2], bias), expand, biases)
    same(stats, ints(5 + 2 * count for count in expected.counts))


def node_ranks_of(nodes):
    return nodes[0] if len(set(nodes)) == 1 else 1


def every_mode(world, nodes):
    """All of DeepEP's 144 modes, dealt in turn to all 64 settings of its switches."""
    modes = list(itertools.product((1, 0), (128, 1), (0, 1), (0, 1, 2), ((0, 0), (0, 1), (1, 1)), (0, 1)))
    switches = list(itertools.product((0, 1), repeat=6))
    turns = itertools.cycle(modes[::5] + modes[1::5] + modes[2::5] + modes[3::5] + modes[4::5])
    for seed, (hybrid, multiple, deterministic, synced, unused, skewed) in enumerate(switches):
        buffer = deep_ep.ElasticBuffer(world.group, None, 0, 6, 40, 0, False, deterministic, hybrid, multiple)
        case = Case(uneven_batches(world.size), seed=seed, unused=0.3 * unused, skewed=skewed)
        payloads, expected = payloads_of(case), {}
        for copy, alignment, fp8, biases, (previous, allocate), asynchronous in itertools.islice(turns, 3):
            if alignment not in expected:
                expected[alignment] = Expected(case, world, buffer, node_ranks_of(nodes), alignment, 6)
            payload = payloads[fp8 * (1 + seed % 2)]
            round_trip(expected[alignment], payload, bool(synced), copy, biases, previous, asynchronous, allocate)


@pytest.mark.parametrize("nodes", CLUSTERS, ids=name_of)
def test_every_mode(run_ranks, device, nodes):
    run_ranks(every_mode, sum(nodes), nodes, nodes=nodes, timeout=600)


def test_the_reference_tells_the_rounding_orders_apart():
    case = Case(uneven_batches(4), unused=0)
    recipes = [(True, True, 2), (True, True, None), (True, False, None), (False, True, 2), (False, True, None)]
    terms = [*(lambda token, recipe=recipe: case.v2_terms(token, *recipe) for recipe in recipes), case.v1_terms]
    sums = [torch.cat([case.combined(rank, each, 1) for rank in range(4)]) for each in terms]
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(sums, 2))


def beyond_the_limits(world, nodes):
    buffer = deep_ep.ElasticBuffer(world.group, num_bytes=2 << 20)
    for case in [
        Case([3, 2, 4], hidden=1, experts=8, topk=3),
        Case([3, 2, 4], hidden=7, experts=2, topk=2),
        Case([2, 1, 2], hidden=136, experts=4096, topk=33),
        Case([3, 0, 0], experts=6, topk=2),
        Case([0, 0, 0]),
        Case([2, 2, 2], unused=1),
        Case([3, 2, 4], dtype=torch.float16),
        Case([3, 2, 4], dtype=torch.float32),
    ]:
        for synced, payload in zip((True, False), payloads_of(case), strict=False):
            round_trip(Expected(case, world, buffer, node_ranks_of(nodes), 4, 5), payload, synced, biases=2)


@pytest.mark.parametrize("nodes", [[3], [1, 1, 1]], ids=name_of)
def test_h04_h07_shapes_and_types_that_deepep_refuses(run_ranks, device, nodes):
    run_ranks(beyond_the_limits, 3, nodes, nodes=nodes)


def handles(world):
    buffer = deep_ep.ElasticBuffer(world.group, num_max_tokens_per_rank=6, hidden=40)
    cases = [Case(uneven_batches(2), seed=seed) for seed in range(3)]
    expected = [Expected(case, world, buffer, 2, 4, 6) for case in cases]
    made = []
    for case in cases:
        ids = case.mine(case.ids, world)
        got = buffer.dispatch(case.mine(case.x, world), ids, num_experts=12, expert_alignment=4, do_expand=True)
        assert got[2] is None
        ids.fill_(0)
        made.append(got[3])

    # In another order, on a newer buffer, with scales and weights that the first call lacked, and in either layout.
    del buffer
    buffer = deep_ep.ElasticBuffer(world.group, num_bytes=4 << 20)
    for case, wanted, handle in reversed(list(zip(cases, expected, made, strict=True))):
        payload = quantize(case.x)
        x, weights = tuple(case.mine(part, world) for part in payload), case.mine(case.weights, world)
        for expand in (True, False):
            got = buffer.dispatch(x, topk_weights=weights, handle=handle, do_expand=expand)
            wanted.check_rows(got, payload, expand, True, False)
            assert handle.do_expand

        # Expanded input may be longer than dispatch's, or end with its last real row, and have any width.
        for rows in (len(wanted.layout) + 3, max(wanted.real) + 1):
            sums, weights, _ = buffer.combine(wanted.outputs[True][:rows, :9].to(world.device), handle)
            same(sums, wanted.sums[True, 0][:, :9])
            assert weights is None

    case, wanted = cases[0], expected[0]
    handle = buffer.dispatch(case.mine(case.x, world), case.mine(case.ids, world), None, None, 12, 6, 4, 10)[3]
    assert handle.num_sms == 10
    handle.do_expand = True
    handle.recv_src_metadata = handle.num_recv_tokens_per_expert_list = "assigned"
    assert handle.recv_src_metadata == handle.num_recv_tokens_per_expert_list == "assigned"
    same(buffer.combine(wanted.outputs[True].to(world.device), handle)[0], wanted.sums[True, 0])


def test_handles_serve_any_call_in_any_order(run_ranks, device):
    run_ranks(handles, 2)


def deferred_epilogue(world):
    buffer = deep_ep.EPBuffer(world.group, None, 6, 40, 4, False, 0, True)
    assert buffer.deterministic
    case = Case(uneven_batches(2))
    expected = Expected(case, world, buffer, 1, 4, 6)
    x, ids, weights = (case.mine(each, world) for each in (case.x, case.ids, case.weights))
    for expand, defer in itertools.product((False, True), repeat=2):
        flags = {"async_with_compute_stream": True, "defer_epilogue": defer}

        def results_of(returned, defer=defer):
            return returned.current_stream_wait() if defer else settled(returned, True)[:-1]

        got = results_of(buffer.dispatch(x, ids, weights, None, 12, 6, 4, do_expand=expand, **flags))
        assert len(got) == 4 and got[3].topk_idx is ids
        expected.check_rows(got, (case.x,), expand, True, False)
        expected.check_handle(got[3], expand, True)
        outputs = expected.outputs[expand][: len(got[0])].to(world.device)
        combined = results_of(buffer.combine(outputs, got[3], got[2], **flags))
        assert len(combined) == 2
        expected.check_combine(combined, expand, 0)

    with pytest.raises(RuntimeError, match="do_handle_copy"):
        buffer.dispatch(x, ids, num_experts=12, do_handle_copy=True)
    with contextlib.suppress(RuntimeError):
        buffer.synchronize()
    if world.rank == 1:
        ids.add_(0)
    with pytest.raises(RuntimeError, match=r"rank 1.*topk_idx was changed in place"):
        buffer.combine(outputs, got[3])
        buffer.synchronize()


def test_ep_buffer_defers_its_epilogue(run_ranks, device):
    run_ranks(deferred_epilogue, 2, nodes=[1, 1])


def attributes(world, physical):
    assert deep_ep.get_physical_domain_size(world.group) == physical
    for hybrid in (True, False):
        buffer = deep_ep.ElasticBuffer(world.group, None, 0, 4096, 7168, allow_hybrid_mode=hybrid, explicitly_destroy=1)
        logical = physical if hybrid else (1, 4)
        assert buffer.get_physical_domain_size() == (buffer.num_rdma_ranks, buffer.num_nvlink_ranks) == physical
        assert buffer.get_logical_domain_size() == (buffer.num_scaleout_ranks, buffer.num_scaleup_ranks) == logical
        if world.rank == 0:
            assert deep_ep.get_logical_domain_size(world.group, hybrid) == logical
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(world.rank, logical[1])
        assert (buffer.rank_idx, buffer.num_ranks) == (world.rank, 4) and buffer.group is world.group
        assert buffer.num_bytes == deep_ep.ElasticBuffer.get_buffer_size_hint(world.group, 4096, 7168)
        assert buffer.num_allocated_qps == (129 if hybrid else 17)
        assert [buffer.get_theoretical_num_qps(sms) for sms in (4, 64)] == ([65, 129] if hybrid else [4, 9])
        sms = buffer.get_theoretical_num_sms(256, 8)
        assert sms >= 4 and sms % 2 == 0
        assert buffer.get_comm_stream() is not None
        buffer.barrier(with_cpu_sync=True)
        buffer.destroy()
        buffer.destroy()
        assert buffer.runtime is None
        with pytest.raises(RuntimeError, match="destroyed"):
            buffer.barrier()
    buffer = deep_ep.ElasticBuffer(world.group, 2 << 20, prefer_overlap_with_compute=False, num_gpu_timeout_secs=77)
    assert buffer.get_theoretical_num_sms(256, 8) >= 64 and buffer.runtime.engine.timeout == 77
    with pytest.raises(AssertionError, match="explicitly_destroy"):
        buffer.destroy()


@pytest.mark.parametrize(
    ("nodes", "physical"), [("aaaa", (1, 4)), ("aabb", (2, 2)), ("aaab", (4, 1)), ("abab", (4, 1))]
)
def test_attributes_and_domains(run_ranks, device, nodes, physical):
    run_ranks(attributes, 4, physical, env=lambda rank: {"CROSSDOCK_NODE": nodes[rank]})


def three_nodes_of_eight(world):
    case = Case([2] * 24, hidden=7168, experts=240, topk=8, unused=0.05)
    buffer = deep_ep.ElasticBuffer(world.group, num_max_tokens_per_rank=2, hidden=7168, num_topk=8)
    assert buffer.get_logical_domain_size() == (3, 8)
    round_trip(Expected(case, world, buffer, 8, 1, 2), (case.x,), True, biases=2)


def test_three_nodes_of_eight(run_ranks, device):
    run_ranks(three_nodes_of_eight, 24, nodes=[8, 8, 8], timeout=600)
