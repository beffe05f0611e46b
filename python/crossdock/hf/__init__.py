"""Expert parallelism for the Mixture-of-Experts models of Hugging Face Transformers.

    model = crossdock.hf.from_pretrained("Qwen/Qwen3-30B-A3B", group)  # or shard_experts(model, group)
    model.generate(**prompts)

Only this subpackage imports Transformers, and `import crossdock` does not import it.
"""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("crossdock.hf needs Transformers; run: pip install transformers", name="transformers")

from crossdock.hf.experts import ShardedExperts, exchange_of
from crossdock.hf.generation import join
from crossdock.hf.loading import from_pretrained
from crossdock.hf.sharding import shard_experts

__all__ = ["ShardedExperts", "exchange_of", "from_pretrained", "join", "shard_experts"]
