"""Files in format 1 keep opening. Those in version-1/ were written by b0e5c3d, for recipe.sh: never regenerate them."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

import crossdock

FILES = Path(__file__).with_name("version-1")
PROGRAM = Path(crossdock.__file__).with_name("bin") / "crossdock"
SHAPE = ["--hidden", 64, "--experts", 4, "--topk", 2, "--tokens", 8, "--device", "cpu"]


def run(*arguments, status=0):
    command = [PROGRAM, *map(str, arguments), "--json"]
    ended = subprocess.run(command, cwd=FILES, env={}, capture_output=True, text=True, timeout=120)
    assert ended.returncode == status, ended.stderr + ended.stdout
    return json.loads(ended.stdout)


def stored(name):
    return yaml.safe_load((FILES / name).read_text())


def leaves(tree, path=()):
    """Each value that is no map, by its path."""
    if not isinstance(tree, dict):
        return {path: tree}
    return {place: leaf for key, value in tree.items() for place, leaf in leaves(value, (*path, key)).items()}


@pytest.mark.parametrize("card", ["card.yaml", "card.json"])
def test_a_card_passes_its_recipe_and_catches_drift(card):
    report = run("card", "check", card, "--recipe", "recipe.sh")
    same = {each["field"] for each in report["fields"] if each["status"] == "same"}
    assert same >= {"world", "tp", "pp", "ep", "gbs", "hidden", "experts", "topk"}
    assert run("card", "check", card, "--recipe", "recipe.sh", "--world", 4, status=1)["drift"] == ["world"]


def test_a_card_does_not_pass_a_recipe_that_is_partly_unread(tmp_path):
    recipe = tmp_path / "recipe.sh"
    recipe.write_text("source /no/such/site.sh\n" + (FILES / "recipe.sh").read_text())
    assert run("card", "check", "card.yaml", "--recipe", recipe, status=2)["drift"] == []


@pytest.mark.parametrize(("report", "card"), [("probe.json", "card.yaml"), ("bench.json", "card.json")])
def test_a_report_gives_the_card_that_it_gave(report, card, tmp_path):
    run("card", "record", "--recipe", "recipe.sh", "--report", report, "-o", tmp_path / card)
    old, new = leaves(stored(card)), leaves(yaml.safe_load((tmp_path / card).read_text()))
    del old["date",], old["verification", "versions", "crossdock"]
    assert new.items() >= old.items()


def test_the_gates_report_gives_a_card(tmp_path):
    recipe = tmp_path / "recipe.sh"
    gates_flags = "--num-experts 12 --moe-token-dispatcher-type flex"
    recipe.write_text((FILES / "recipe.sh").read_text().replace("--num-experts 4", gates_flags))
    run("card", "record", "--recipe", recipe, "--report", "gate.json", "-o", tmp_path / "card.json")
    verification = json.loads((tmp_path / "card.json").read_text())["verification"]
    assert (verification["command"], verification["digest"]) == ("train_step", "89d773cd10a99452")


def test_reports_give_their_loads_and_their_time(tmp_path):
    assert run("balance", "probe.json")["layers"][0]["default_max_load"] == 22 + 13
    assert run("balance", "bench.json")["layers"][0]["default_max_load"] == 2693 + 2659
    page = tmp_path / "page.html"
    run("bench", "--nodes", "1,1", *SHAPE, "--iterations", 3, "--baseline", "bench.json", "--report", page)
    assert "215 µs" in page.read_text()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("probe.json", ["probe", "--nodes", "1,1", "--routing", "skewed"]),
        ("bench.json", ["bench", "--ranks", 2, "--iterations", 5]),
    ],
)
def test_todays_reports_have_every_field_and_the_same_digest(name, command):
    old, new = stored(name), run(*command, *SHAPE)
    assert leaves(new).keys() >= leaves(old).keys()
    assert new.get("digest") == old.get("digest")


def test_a_placement_is_read_by_python_and_by_the_probe():
    placement = crossdock.load_placement(FILES / "placement.json", layer=7)
    assert [placement.rank_of(expert) for expert in range(4)] == [0, 1, 0, 1]
    report = run("probe", "--ranks", 2, *SHAPE, "--placement", "placement.json", "--layer", 0)
    assert report["settings"]["placement"]["origin"] == "placement.json"


def test_a_gate_log_is_compared_to_the_last_digit(tmp_path):
    assert run("compare", "gate.jsonl", "gate.jsonl")["matching"] == 3 * 9
    changed = tmp_path / "gate.jsonl"
    changed.write_text((FILES / "gate.jsonl").read_text().replace("4.828820776194334", "4.828820776194335"))
    assert run("compare", "gate.jsonl", changed, status=1)["differing"] == 1
