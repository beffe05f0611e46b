"""Runs a command as a job of ranks on all workers of a Ray cluster: `python -m crossdock.ray_launch -- COMMAND`."""
