"""DeepEP V2. T is this rank's token count, and K the top-k."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deep_ep._adapter.checks import Bias, Payload
from deep_ep._adapter.experimental import Missing
from deep_ep._adapter.handle import EPHandle
from deep_ep._adapter.v2 import CPU_TIMEOUT, GPU_TIMEOUT, CombineResult, DispatchResult, V2Buffer
from deep_ep.utils.event import AnyEvent

__all__ = ["EPHandle", "ElasticBuffer"]


class ElasticBuffer(V2Buffer):
    """Sizes are only recorded: any call fits any buffer. Rows always come in the deterministic order."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = CPU_TIMEOUT,
        num_gpu_timeout_secs: float = GPU_TIMEOUT,
        explicitly_destroy: bool = False,
    ) -> None:
        super().__init__(
            group,
            num_bytes=num_bytes,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            sizing=(hidden, num_topk, use_fp8_dispatch),
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            timeouts=(num_cpu_timeout_secs, num_gpu_timeout_secs),
            explicitly_destroy=explicitly_destroy,
        )

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Has no effect. DeepEP lacks it, but Megatron's V2 patch calls it."""

    def dispatch(
        self,
        x: Payload,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        previous_event_before_epilogue: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> DispatchResult:
        """Sends `x` [T, hidden], or (data, scales), to the owners of `topk_idx` [T, K], or along `handle`.

        Returns (recv_x, recv_topk_idx, recv_topk_weights, handle, event). There is a row per received token or, with
        `do_expand`, per selection of a local expert. With `do_cpu_sync=False` the outputs have their worst-case size.
        """
        return self._dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            (num_experts, num_max_tokens_per_rank, expert_alignment),
            num_sms,
            (previous_event, previous_event_before_epilogue),
            async_with_compute_stream,
            handle,
            do_handle_copy,
            do_cpu_sync,
            do_expand,
            do_zero_padding,
            use_tma_aligned_col_major_sf,
        )

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: AnyEvent = None,
        previous_event_before_epilogue: AnyEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> CombineResult:
        """Sums `x`, laid out as dispatch returned it, back into its tokens, without weighting it.

        Returns (combined_x, combined_topk_weights, event). Each slot's weight comes from the rank that has its expert.
        """
        events = (previous_event, previous_event_before_epilogue)
        return self._combine(x, handle, topk_weights, bias, events, async_with_compute_stream)

    get_pp_buffer_size_hint = Missing()
    pp_set_config = Missing()
    pp_send = Missing()
    pp_recv = Missing()
    get_engram_storage_size_hint = Missing()
    engram_write = Missing()
    engram_fetch = Missing()
    get_agrs_num_max_session_bytes = Missing()
    get_agrs_buffer_size_hint = Missing()
    agrs_set_config = Missing()
    create_agrs_session = Missing()
    destroy_agrs_session = Missing()
    agrs_new_session = Missing()
    agrs_get_inplace_tensor = Missing()
    all_gather = Missing()
