"""The name of the native module in DeepEP 2.x."""

from deep_ep._adapter.checks import topk_idx_t
from deep_ep._adapter.config import Config
from deep_ep.utils.event import EventHandle

__all__ = ["Config", "EventHandle", "topk_idx_t"]
