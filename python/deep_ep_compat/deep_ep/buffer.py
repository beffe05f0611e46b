"""Where DeepEP 1.x keeps `Buffer`."""

from deep_ep.buffers.legacy import Buffer

__all__ = ["Buffer"]
