"""torch.compile for tests. Ranks inherit the imports here, which would cost each of them seconds."""

import networkx  # noqa: F401
import torch
import torch._dynamo
import torch._inductor.compile_fx

torch.compiler.list_backends()
if torch.__version__ < "2.10":
    # Later versions imply this for a whole graph.
    torch._dynamo.config.capture_dynamic_output_shape_ops = True


def configured(**settings):
    return torch._dynamo.config.patch(**settings)


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def on_first(world, function, **options):
    """Compiled on rank 0, and eager on the others."""
    return whole(function, **options) if world.rank == 0 else function
