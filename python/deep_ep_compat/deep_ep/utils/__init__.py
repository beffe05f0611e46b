"""Both events are here, as in DeepEP 1.x: Megatron takes a failure to import either for DeepEP's absence."""

from deep_ep.utils.event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
