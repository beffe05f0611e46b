"""Stands for a user's training script."""

import json

for step in (1, 2):
    print(json.dumps({"step": step, "loss": 2 / step}))
