"""Only the import path of one of DeepEP's test helpers; `deep_ep._adapter.helpers` says how to use the real one."""

from deep_ep._adapter.helpers import absent_from

__getattr__ = absent_from(__name__)
