"""The domain sizes. For the helpers of DeepEP's tests, see `deep_ep._adapter.helpers`."""

from deep_ep._adapter.domains import get_logical_domain_size, get_physical_domain_size
from deep_ep._adapter.helpers import absent_from

__all__ = ["get_logical_domain_size", "get_physical_domain_size"]

__getattr__ = absent_from(__name__)
