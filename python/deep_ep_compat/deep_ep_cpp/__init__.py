"""The name of the native module in DeepEP 1.x."""

from deep_ep._C import Config, EventHandle

__all__ = ["Config", "EventHandle"]
