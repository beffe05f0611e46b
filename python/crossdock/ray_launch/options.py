"""The command line, and the variables that stand in for it."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from crossdock.ray_launch.result import USAGE, LaunchError
from crossdock.ray_launch.variables import OWN_VARIABLES

_MOST_NODES, _MOST_RANKS_PER_NODE = 65536, 512
_MOST_SECONDS = 10**7


@dataclass(frozen=True)
class Options:
    command: list[str]
    address: str
    nodes: int
    #: None stands for one per GPU, or one on a worker without any.
    ranks_per_node: int | None
    resource: str | None
    #: For all ranks. Values may be secrets.
    variables: dict[str, str]
    join_timeout: float
    time_limit: float
    grace: float
    log_dir: Path | None
    #: The value and origin of each setting, for reports.
    settings: dict[str, dict[str, object]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would exit with 2, which means INCONCLUSIVE.
        raise LaunchError(USAGE, f"{message}; see --help")


def _parser() -> _Parser:
    parser = _Parser(
        prog="python -m crossdock.ray_launch",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT...]",
        description="Runs COMMAND as one job on all workers of a Ray cluster, with torchrun's variables.",
        epilog="Exit codes: 0 pass, 1 fail, 2 inconclusive, 4 unavailable, 64 bad usage.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--nodes", metavar="N", help="how many workers must have joined, no more and no fewer (default: NNODES)")
    add("--ranks-per-node", metavar="N", help="default: GPUS_PER_NODE, else one per GPU, else 1")
    add("--address", help="the cluster (default: RAY_ADDRESS, else the one that this machine belongs to)")
    add("--resource", metavar="NAME", help="the Ray resource that marks a worker (default: GPU if any, else CPU)")
    add("--env", metavar="NAME[=VALUE]", action="append", default=[], help="set on all ranks, as EP_* always are")
    add("--join-timeout", metavar="SECONDS", type=_seconds, default=300.0, help="to get the workers (default: 300)")
    add("--time-limit", metavar="SECONDS", type=_seconds, default=1000.0, help="for COMMAND (default: 1000)")
    add("--grace", metavar="SECONDS", type=_seconds, default=10.0, help="for the rest once a rank fails (default: 10)")
    add("--log-dir", metavar="FOLDER", type=Path, help="keep each rank's whole output in FOLDER/rank-N.log")
    add("--json", action="store_true", help="print one JSON object, which includes rank 0's output")
    return parser


def _seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to {_MOST_SECONDS}")
    return value


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The launcher's own arguments, and the command."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return list(arguments[:end]), list(arguments[end + 1 :])


def parse(arguments: Sequence[str], environment: Mapping[str, str]) -> Options:
    own, command = split(arguments)
    flags, stray = _parser().parse_known_args(own)
    if not command:
        raise LaunchError(USAGE, "give the command after --, as in: --nodes 2 -- crossdock probe")
    if stray:
        raise LaunchError(USAGE, f"{stray[0].partition('=')[0]} is no option; the command and its own go after --")
    if Path(command[0]).name == "torchrun":
        raise LaunchError(USAGE, "ray_launch starts the ranks itself; give the command that torchrun would run")

    settings: dict[str, dict[str, object]] = {}

    def choose(flag: str, value: str | None, *names: str) -> tuple[str | None, str]:
        if value is not None:
            return value, flag
        given = {name: environment[name].strip() for name in names if environment.get(name, "").strip()}
        if len(set(given.values())) > 1:
            both = " but ".join(f"{name}={text}" for name, text in given.items())
            raise LaunchError(USAGE, f"{both}; make them equal, or give {flag}")
        return next(((text, name) for name, text in given.items()), (None, "default"))

    def number(name: str, most: int, *names: str) -> int | None:
        text, origin = choose(f"--{name.replace('_', '-')}", getattr(flags, name), *names)
        if text is None:
            return None
        if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
            raise LaunchError(USAGE, f"{origin} is {text!r}; give a whole number from 1 to {most}")
        settings[name] = {"value": int(text), "origin": origin}
        return int(text)

    nodes = number("nodes", _MOST_NODES, "NNODES", "NUM_NODES")
    if nodes is None:
        raise LaunchError(USAGE, "say how many workers the cluster should have, with --nodes or NNODES")
    ranks_per_node = number("ranks_per_node", _MOST_RANKS_PER_NODE, "GPUS_PER_NODE")
    address, origin = choose("--address", flags.address, "RAY_ADDRESS")
    settings["address"] = {"value": address or "auto", "origin": origin}
    variables = _variables(flags.env, environment)
    if variables:
        settings["variables"] = {"value": sorted(variables), "origin": "--env and EP_*"}
    return Options(
        command=command,
        address=address or "auto",
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        resource=flags.resource,
        variables=variables,
        join_timeout=flags.join_timeout,
        time_limit=flags.time_limit,
        grace=flags.grace,
        log_dir=flags.log_dir,
        settings=settings,
    )


def _variables(requests: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    variables = {name: value for name, value in environment.items() if name.startswith("EP_")}
    for request in requests:
        name, has_value, value = request.partition("=")
        if not (name.isascii() and name.isidentifier()):
            raise LaunchError(USAGE, "--env takes NAME or NAME=VALUE, with letters, digits and _ in the name")
        if name in OWN_VARIABLES:
            raise LaunchError(USAGE, f"--env {name}: ray_launch sets that variable itself; leave it out")
        if not has_value and name not in environment:
            if not name.isupper():  # Perhaps a token, pasted in place of its name.
                raise LaunchError(USAGE, "--env names no variable that is set here; give NAME or NAME=VALUE")
            raise LaunchError(USAGE, f"--env {name}: it is not set here; set it, or write {name}=VALUE")
        variables[name] = value if has_value else environment[name]
    return variables
