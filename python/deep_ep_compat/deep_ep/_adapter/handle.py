"""V2's handle. Its tensors are derived from the route on first use, since most callers read few of them or none."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from crossdock.engine import Route
from deep_ep._adapter import tables
from deep_ep._adapter.link import Link
from deep_ep._adapter.rounding import align
from deep_ep.utils.event import EventHandle

_Value = TypeVar("_Value")


class _Derived(Generic[_Value]):
    """Like `cached_property`, so the field can be assigned, but in order with the dispatch that filled the route."""

    def __init__(self, derive: Callable[[EPHandle], _Value]) -> None:
        self._derive = derive
        self.__doc__ = derive.__doc__

    def __get__(self, handle: EPHandle | None, owner: type) -> Any:
        if handle is None:
            return self
        if handle._captured and not torch.cuda.is_current_stream_capturing():
            # Nothing in the graph would keep this value current, so each read derives it anew.
            return self._derive(handle)
        if handle._planned is not None:
            handle._planned.current_stream_wait()
        return vars(handle).setdefault(self._derive.__name__, self._derive(handle))


class EPHandle:
    """The routing of one dispatch. L is the number of local experts, and K the top-k. Tensors are int32."""

    token_metadata_at_forward: Tensor | None = None
    channel_linked_list: Tensor | None = None

    def __init__(
        self,
        link: Link,
        route: Route,
        topk_idx: Tensor,
        *,
        num_max_tokens_per_rank: int,
        expert_alignment: int,
        num_sms: int,
        synced: bool,
        scaleup_ranks: int,
        planned: EventHandle | None,
    ) -> None:
        self.do_expand = route.layout == "expert"
        self.num_experts = route.placement.experts
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_sms = num_sms
        self.topk_idx = topk_idx
        self._link = link
        self._route = route
        #: By `do_expand`. The other layout is planned when a call asks for it.
        self._routes = {self.do_expand: route}
        self._synced = synced
        self._scaleup_ranks = scaleup_ranks
        self._planned = planned
        self._captured = not link.on_host and torch.cuda.is_current_stream_capturing()
        self._ids_version = None if topk_idx.is_inference() else topk_idx._version

    @cached_property
    def num_recv_tokens(self) -> int:
        """The rows of the plain layout."""
        received = self._route.received_tokens
        return received if self._synced and received is not None else self._worst_rows(expanded=False)

    @cached_property
    def num_expanded_tokens(self) -> int:
        """The rows of the expanded layout."""
        return sum(self._aligned_counts()) if self._synced else self._worst_rows(expanded=True)

    @cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        """Aligned. Empty without CPU sync."""
        return self._aligned_counts() if self._synced else []

    @_Derived
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        """[L]."""
        return self._route.counts.int()

    @_Derived
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """[L]: where each expert's real rows end in the expanded layout; in the plain one, where its gap would end."""
        counts = self._route.counts
        if self._route.layout == "expert":
            return (self._route.expert_starts + counts).int()
        return align(counts, self.expert_alignment).cumsum(0, dtype=torch.int32)

    @_Derived
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """The running total of received tokens, by their source's index in its scale-up domain."""
        return self._route.source_starts.diff().view(-1, self._scaleup_ranks).sum(0).cumsum(0, dtype=torch.int32)

    @_Derived
    def recv_src_metadata(self) -> Tensor:
        """[num_recv_tokens, K + 2]: source id; source rank x K + last local slot; each slot's row. -1 in the tail."""
        route, rows, device = self._route, self.num_recv_tokens, self._link.device
        tokens = tables.padded(route.source_tokens, rows)
        slot_rows = tables.padded(route.slot_rows, rows)
        numbers = torch.arange(rows, dtype=torch.int32, device=device)
        sources = torch.bucketize(numbers, route.source_starts[1:], right=True, out_int32=True)
        last_slots = ((slot_rows >= 0) * torch.arange(route.topk, dtype=torch.int32, device=device)).amax(1)
        head = torch.stack([sources * self.num_max_tokens_per_rank + tokens, sources * route.topk + last_slots], dim=1)
        return torch.cat([head.masked_fill_(tokens.unsqueeze(1) < 0, -1), slot_rows], dim=1)

    @_Derived
    def dst_buffer_slot_idx(self) -> Tensor:
        """[T, K], all -1: rows pass through no staging slots."""
        return torch.full((self._route.tokens, self._route.topk), -1, dtype=torch.int32, device=self._link.device)

    def _aligned_counts(self) -> list[int]:
        return [align(count, self.expert_alignment) for count in self._route.host_counts or ()]

    def _worst_rows(self, expanded: bool) -> int:
        tokens, local = self._link.size * self.num_max_tokens_per_rank, self._link.experts(self.num_experts).local
        return worst_rows(expanded, tokens, self._route.topk, local, self.expert_alignment)


def worst_rows(expanded: bool, tokens: int, topk: int, local_experts: int, alignment: int) -> int:
    """The rows of an output without CPU sync, if all ranks together have `tokens`."""
    if not expanded:
        return tokens
    return align(tokens * min(topk, local_experts) + (alignment - 1) * local_experts, alignment)
