"""The buffer of DeepEP's hybrid-ep branch. T is this rank's token count, E the number of experts, L of local ones.

The engine sees a routing map as E slots per token, so probabilities travel, and come back, in their dense positions.
"""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from deep_ep._adapter import checks, tables
from deep_ep._adapter.base import BufferBase
from deep_ep._adapter.call import Call
from deep_ep._adapter.link import Experts, Link, Settings
from deep_ep._adapter.rounding import align

__all__ = ["HybridEPBuffer", "HybridEpConfigInstance", "indices_to_map"]

Handle = tuple[Any, ...]

_DOMAIN_VARIABLE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
_NAMES = {
    "about alignment": "about pad_multiple",
    "about scales": "about scaling_factor's",
    "about topk": "about the width of routing_map",
    "about weights": "about probs",
    "row_values": "probs",
}


@dataclass
class HybridEpConfigInstance:
    """The largest sizes that a buffer has been given or has met."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0


_POCKET = tables.Pocket(tables.SavedRoute, {11: 0}, "dispatch_with_permute")


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """The dense (routing_map, probs) of a top-k routing. Id -1 selects nothing."""
    unused = topk_idx == -1
    # An unused slot adds zero to column 0.
    columns = topk_idx.long().masked_fill(unused, 0)
    shape = (num_of_tokens, num_of_experts)
    routing_map = columns.new_zeros(shape, dtype=torch.int32).scatter_add_(1, columns, (~unused).int()) > 0
    if topk_weights is None:
        return routing_map, None
    weights = topk_weights.float().masked_fill(unused, 0)
    return routing_map, weights.new_zeros(shape).scatter_add_(1, columns, weights)


class HybridEPBuffer(BufferBase):
    """Sizes are only recorded: any call fits, and token counts may differ between ranks."""

    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        *,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = True,
    ) -> None:
        def read_settings() -> Settings:
            checks.integer("hidden_dim", hidden_dim, 0)
            checks.integer("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0)
            checks.integer("num_local_experts", num_local_experts, 0)
            text = os.environ.get(_DOMAIN_VARIABLE, "").strip()
            if text and not (text.isascii() and text.isdigit() and 0 < int(text) < 1 << 31):
                raise ValueError(f"{_DOMAIN_VARIABLE} is {text[:40]!r}; give a positive number of ranks")
            return Settings(ranks_per_domain=int(text) if text else None)

        super().__init__(group, read_settings, explicitly_destroy=True)
        link = self._link()
        self.group, self.rank, self.group_size = group, link.rank, link.size
        self.use_fp8 = use_fp8
        config = HybridEpConfigInstance(hidden_dim, max_num_of_tokens_per_rank, num_local_experts)
        self.configurer = SimpleNamespace(buffer_config=config)
        domain, nodes = link.settings.ranks_per_domain, link.engine.node_of_rank
        if domain is not None and nodes != [rank // domain for rank in range(link.size)]:
            warnings.warn(
                f"{_DOMAIN_VARIABLE} is {domain}, but not all ranks of such a block can map each other's memory; "
                f"the ranks' nodes are {nodes}",
                stacklevel=2,
            )

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        pad_multiple: int | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        non_blocking: bool = False,
        handle: Handle | None = None,
        fuse_permute_dispatch: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Handle]:
        """Sends `hidden` [T, width] to the experts in `routing_map` [T, E], or along `handle`.

        Returns (tokens, probs, scales, tokens_per_expert, handle), with rows by local expert, source rank and source
        token. Rows beyond `num_permuted_tokens` are dropped, and set `handle[-1]` on the rank that they were meant for.
        """
        link = self._link_for(hidden)
        engine, device = link.engine, link.device
        with Call(link, _NAMES) as call:
            try:
                route = None if handle is None else _POCKET.take(handle).route_on(link)
                tokens = "tokens" if route is None else route.tokens
                tokens = checks.tensor("hidden", hidden, device, None, tokens, "width").shape[0]
                if route is None:
                    wanted = checks.tensor("routing_map", routing_map, device, (torch.bool,), tokens, "experts")
                    experts = link.experts(checks.integer("the width of routing_map", wanted.shape[1], 1))
                    pad = checks.integer("pad_multiple", pad_multiple or 1, 1)
                    if non_blocking and num_permuted_tokens is None:
                        raise ValueError("non_blocking is set, but num_permuted_tokens is None; give the output's rows")
                else:
                    experts, pad = link.experts(route.topk), route.alignment
                    if pad_multiple and pad_multiple != pad:
                        raise ValueError(f"pad_multiple is {pad_multiple}, but the handle's is {pad}; leave it out")
                    if isinstance(num_permuted_tokens, Tensor) and num_permuted_tokens.is_cuda:
                        # Megatron passes the sum of tokens_per_expert, which is not worth a wait for the GPU.
                        num_permuted_tokens = None
                rows = (
                    None
                    if num_permuted_tokens is None
                    else checks.integer("num_permuted_tokens", num_permuted_tokens, 0)
                )
                if num_of_experts_per_rank not in (None, experts.local):
                    raise ValueError(
                        f"num_of_experts_per_rank is {num_of_experts_per_rank}, but this rank has {experts.local} of "
                        f"the {experts.total} experts in routing_map; give that"
                    )
                if probs is not None:
                    checks.tensor("probs", probs, device, checks.FP32, tokens, experts.total)
                if scaling_factor is not None:
                    checks.tensor("scaling_factor", scaling_factor, device, None, tokens, "scales")
            except Exception as error:
                call.refuse(error)

            if route is None:
                overflow = torch.zeros(1, dtype=torch.int32, device=device)
                if rows is not None:
                    wanted = _drop_overflow(link, experts, wanted, pad, rows, overflow)
                ids = torch.where(wanted, torch.arange(experts.total, dtype=torch.int32, device=device), -1)
                options: dict[str, Any] = {"alignment": pad, "capacity": rows, "placement": experts.placement}
                got = engine.dispatch(hidden, ids, scales=scaling_factor, weights=probs, **options)
                handle = (_POCKET.put(overflow.new_empty(0), tables.SavedRoute(link, got.route)), *[None] * 9, overflow)
                self._note_sizes(hidden, experts)
            else:
                got = engine.dispatch_along(hidden, route, scales=scaling_factor, weights=probs)
            assert handle is not None

            counts = None if non_blocking else got.route.host_counts
            if counts is not None:
                per_expert = torch.tensor([align(count, pad) for count in counts], dtype=torch.int64, device="cpu")
            else:
                per_expert = align(got.counts, pad)
                # A backward pass ignores the counts, and must not wait for them.
                if not non_blocking and route is None:
                    per_expert = per_expert.cpu()
            if rows is None or rows == got.route.rows:
                return got.rows, got.weights, got.scales, per_expert, handle
            handle[-1].bitwise_or_(align(got.counts, pad).sum() > rows)
            weights, scales = (None if each is None else _resized(each, rows) for each in (got.weights, got.scales))
            return _resized(got.rows, rows), weights, scales, per_expert, handle

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Handle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Sums `hidden` back into its tokens, per rank and then per node, and puts `probs` back in [T, E]."""
        link = self._link_for(hidden)
        with Call(link, _NAMES) as call:
            try:
                route = _POCKET.take(handle).route_on(link)
                rows = checks.tensor("hidden", hidden, link.device, checks.SUMMABLE, "rows", "width").shape[0]
                if probs is not None:
                    probs = tables.fitted("probs", checks.tensor("probs", probs, link.device, checks.FP32, rows), route)
                hidden = tables.fitted("hidden", hidden, route)
            except Exception as error:
                call.refuse(error)
            sums, dense_probs, _ = link.engine.combine(hidden, route, reduction="nested", row_values=probs)
            return sums, dense_probs

    def _note_sizes(self, hidden: Tensor, experts: Experts) -> None:
        config = self.configurer.buffer_config
        config.max_num_of_tokens_per_rank = max(config.max_num_of_tokens_per_rank, hidden.shape[0])
        config.hidden_dim = max(config.hidden_dim, hidden.shape[1])
        config.num_of_experts_per_rank = max(config.num_of_experts_per_rank, experts.local)


def _drop_overflow(link: Link, experts: Experts, wanted: Tensor, pad: int, rows: int, flag: Tensor) -> Tensor:
    """Collective. Returns `wanted` without the selections that would land beyond an owner's `rows`, and sets `flag`.

    The engine takes an overflow for an error. So owners get the counts first, and answer with how many rows fit.
    """
    counts, sent = tables.send_tallies(link, experts, wanted.sum(0))
    padded = align(counts.sum(1, keepdim=True), pad)
    firsts = padded.cumsum(0) - padded + counts.cumsum(1) - counts
    fitting = torch.minimum((rows // pad * pad - firsts).clamp_(min=0), counts)
    flag.copy_((fitting < counts).any())
    # Combine takes only floats, and FP32 holds 24 bits, so a count goes as two halves.
    halves = torch.stack([fitting >> 16, fitting & 0xFFFF], dim=2).view(-1, 2).float()
    high, low = link.engine.combine(halves, sent.route).rows.int().unbind(1)
    return wanted & (wanted.cumsum(0, dtype=torch.int32) <= (high << 16) + low)


def _resized(rows: Tensor, count: int) -> Tensor:
    if count <= rows.shape[0]:
        return rows[:count]
    whole = rows.new_zeros((count, *rows.shape[1:]))
    whole[: rows.shape[0]] = rows
    return whole
