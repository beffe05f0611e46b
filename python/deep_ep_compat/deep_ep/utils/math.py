"""Rounding. For the helpers of DeepEP's tests, see `deep_ep._adapter.helpers`."""

from deep_ep._adapter.helpers import absent_from
from deep_ep._adapter.rounding import align, ceil_div

__all__ = ["align", "ceil_div"]

__getattr__ = absent_from(__name__)
