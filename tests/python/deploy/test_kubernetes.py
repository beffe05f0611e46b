"""`crossdock manifest ray` and `data-prep`."""

import json
import random
import re

import pytest
import yaml

from .project import RAY_VERSION
from .tools import IMAGE, PROGRAM, RECIPE, manifest, refusal, run, write

TYPES = {
    "p5": [],
    "p5en": [],
    "roce": [],
    "infiniband": [],
    "a3-mega": ["--tcpxo-image", "registry.example.com/rxdm:v1.0.0"],
    "cpu": [],
}
EVERYTHING = [
    *("--name", "grpo", "--namespace", "rl", "--claim", "shared", "--pull-secret", "pull", "--deterministic"),
    *("--secret", "HF_TOKEN=hub/token", "--env", "NCCL_DEBUG=INFO", "--nic-resource", "example.com/nic=4"),
]
RAY = ["manifest", "ray", "--image", IMAGE, "--instance-type", "p5en", "--nodes", "2"]
PREP = ["manifest", "data-prep", "--image", IMAGE, "--claim", "shared"]
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Cluster:
    def __init__(self, kind="p5en", *words, nodes=2, **options):
        self.whole = manifest("ray", "--instance-type", kind, "--nodes", nodes, *TYPES[kind], *words, **options)
        self.spec = self.whole["spec"]
        (self.group,) = self.spec["workerGroupSpecs"]
        self.head, self.worker = self.spec["headGroupSpec"]["template"]["spec"], self.group["template"]["spec"]
        self.main = self.worker["containers"][0]


def expanded(text, variables):
    """As Kubernetes treats a command or a value."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def variables_of(pod):
    values = {}
    for entry in pod["containers"][0]["env"]:
        assert entry["name"] not in values
        values[entry["name"]] = expanded(entry["value"], values) if "value" in entry else "(a secret)"
    return values


def start(pod, env, status=0):
    values = variables_of(pod)
    words = [expanded(word, values) for word in pod["containers"][0]["command"]]
    return run(*words, env={**values, **env}, status=status)


def volume_at(pod, path):
    (name,) = [mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == path]
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == name]
    return volume


def node_rules(pod):
    (term,) = pod["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    return term["matchExpressions"]


# The fields of KubeRay's and Kubernetes' types that manifests may use. Kubernetes drops any other without a word.
TEXTS = {str: str}
METADATA = {"name": str, "namespace": str, "annotations": TEXTS, "labels": TEXTS}
SELECTOR = {"matchExpressions": [{"key": str, "operator": str, "values": [str]}]}
CONTAINER = {
    **dict.fromkeys(["name", "image", "imagePullPolicy"], str),
    "command": [str],
    "env": [{"name": str, "value": str, "valueFrom": {"secretKeyRef": {"name": str, "key": str}}}],
    "volumeMounts": [{"name": str, "mountPath": str}],
    "resources": {"requests": TEXTS, "limits": TEXTS},
    "securityContext": {"capabilities": {"add": [str]}, "privileged": bool},
}
VOLUME = {
    "name": str,
    "emptyDir": {"medium": str, "sizeLimit": str},
    "hostPath": {"path": str},
    "persistentVolumeClaim": {"claimName": str},
}
POD = {
    **{"automountServiceAccountToken": bool, "hostNetwork": bool, "dnsPolicy": str, "restartPolicy": str},
    "containers": [CONTAINER],
    "volumes": [VOLUME],
    "imagePullSecrets": [{"name": str}],
    "tolerations": [{"key": str, "operator": str, "effect": str}],
    "affinity": {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [SELECTOR]}},
        "podAntiAffinity": {REQUIRED: [{"labelSelector": SELECTOR, "topologyKey": str}]},
    },
}
TEMPLATE = {"metadata": METADATA, "spec": POD}
HEAD = {"rayStartParams": TEXTS, "template": TEMPLATE}
WORKERS = {**HEAD, "groupName": str, "replicas": int, "minReplicas": int, "maxReplicas": int}
RAY_SPEC = {"rayVersion": str, "enableInTreeAutoscaling": bool, "headGroupSpec": HEAD, "workerGroupSpecs": [WORKERS]}
OBJECT = {"apiVersion": str, "kind": str, "metadata": METADATA}


def misfits(value, shape, path=""):
    if isinstance(shape, list) and isinstance(value, list):
        return [each for item in value for each in misfits(item, shape[0], path)]
    if isinstance(shape, dict) and isinstance(value, dict):
        return [each for key in value for each in misfits(value[key], shape.get(key, shape.get(str)), f"{path}.{key}")]
    return [] if type(value) is shape else [path]


@pytest.mark.parametrize("kind", TYPES)
def test_the_cluster_has_only_kuberays_fields(kind):
    for cluster in Cluster(kind), Cluster(kind, *EVERYTHING):
        assert misfits(cluster.whole, {**OBJECT, "spec": RAY_SPEC}) == []
        assert (cluster.whole["apiVersion"], cluster.whole["kind"]) == ("ray.io/v1", "RayCluster")
    cluster.main["volumeMount"] = []
    assert len(misfits(cluster.spec, RAY_SPEC)) == 1


def test_the_other_pods_have_only_kubernetes_fields():
    assert misfits(Cluster("p5", "--profile", "aws-efa").spec, RAY_SPEC) == []
    job = manifest("data-prep", "--recipe", RECIPE, "--claim", "shared", "--secret", "HF_TOKEN")
    assert misfits(job, {**OBJECT, "spec": {"backoffLimit": int, "template": TEMPLATE}}) == []


def test_k1_secrets_are_only_referred_to():
    assert "secretKeyRef" not in json.dumps(Cluster().whole)
    cluster = Cluster("p5", "--secret", "HF_TOKEN", "--secret", "WANDB_API_KEY=logs/key", env={"HF_TOKEN": "hush"})
    assert "hush" not in json.dumps(cluster.whole)
    for pod in cluster.head, cluster.worker:
        assert pod["containers"][0]["env"][-2:] == [
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "crossdock", "key": "HF_TOKEN"}}},
            {"name": "WANDB_API_KEY", "valueFrom": {"secretKeyRef": {"name": "logs", "key": "key"}}},
        ]


@pytest.mark.parametrize(
    "words",
    [
        ["--env", "HF_TOKEN=hush"],
        ["--env", "PROXY=http://me:hush@proxy"],
        ["--env", "hush"],
        ["--secret", "HF_TOKEN=hush"],
        ["--secret", "hf_hush"],
        ["--image", "docker://me:hush@registry.example.com/a:1"],
    ],
)
def test_k1_a_literal_secret_is_refused_and_not_echoed(words):
    ended = run(PROGRAM, *RAY, "--json", *words, status=64)
    assert "hush" not in ended.stdout + ended.stderr


@pytest.mark.parametrize("kind", TYPES)
def test_k3_k5_k7_k8_k9_hold_for_every_type(kind):
    cluster = Cluster(kind, nodes=3)
    for pod in cluster.head, cluster.worker:
        assert pod["automountServiceAccountToken"] is False
        assert pod["containers"][0]["image"] == IMAGE
        assert variables_of(pod)["NNODES"] == "3"
        volumes = [volume["name"] for volume in pod["volumes"]]
        assert len(set(volumes)) == len(volumes)
        for container in pod["containers"]:
            assert container["resources"]["requests"] == container["resources"]["limits"]
            assert {"cpu", "memory"} <= container["resources"]["limits"].keys()
            assert {mount["name"] for mount in container["volumeMounts"]} <= set(volumes)

    assert {"key": "nvidia.com/gpu.present", "operator": "NotIn", "values": ["true"]} in node_rules(cluster.head)
    assert cluster.spec["headGroupSpec"]["rayStartParams"]["num-gpus"] == "0"
    assert variables_of(cluster.head)["NVIDIA_VISIBLE_DEVICES"] == "void"

    (rule,) = cluster.worker["affinity"]["podAntiAffinity"][REQUIRED]
    assert rule["topologyKey"] == "kubernetes.io/hostname"
    assert rule["labelSelector"] == {
        "matchExpressions": [{"key": "ray.io/node-type", "operator": "In", "values": ["worker"]}]
    }
    assert cluster.group["template"]["metadata"]["labels"]["ray.io/node-type"] == "worker"

    assert [cluster.group[key] for key in ("replicas", "minReplicas", "maxReplicas")] == [3, 3, 3]
    assert cluster.spec["enableInTreeAutoscaling"] is False
    assert cluster.spec["rayVersion"] == RAY_VERSION


@pytest.mark.parametrize("kind", ["p5", "p5en", "roce", "infiniband"])
def test_k4_rdma_workers_can_pin_memory_without_privilege(kind):
    cluster = Cluster(kind)
    assert cluster.main["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert volume_at(cluster.worker, "/dev/infiniband")["hostPath"] == {"path": "/dev/infiniband"}
    assert cluster.worker.get("hostNetwork", False) == (not kind.startswith("p5"))


def test_k4_privilege_has_a_stated_reason_and_gives_way_to_a_device_plugin():
    assert "privileged" in run(PROGRAM, *RAY, "--profile", "aws-efa").stderr
    cluster = Cluster("p5en", "--profile", "aws-efa")
    assert cluster.main["securityContext"]["privileged"] is True
    assert "/dev/gdrdrv" in cluster.group["template"]["metadata"]["annotations"]["crossdock/privileged-because"]
    assert "privileged" not in json.dumps(cluster.head)

    cluster = Cluster("p5en", "--profile", "aws-efa", "--gdrdrv-resource", "example.com/gdrdrv")
    assert "privileged" not in json.dumps(cluster.whole)
    assert cluster.main["resources"]["limits"]["example.com/gdrdrv"] == "1"


@pytest.mark.parametrize(("kind", "nics"), [("p5", "32"), ("p5en", "16")])
def test_k5_aws_workers_take_the_node(kind, nics):
    cluster = Cluster(kind)
    assert cluster.main["resources"]["limits"] == {
        "cpu": "90",
        "memory": "1024Gi",
        "nvidia.com/gpu": "8",
        "vpc.amazonaws.com/efa": nics,
    }
    assert volume_at(cluster.worker, "/dev/shm")["emptyDir"] == {"medium": "Memory", "sizeLimit": "128Gi"}
    assert f"{kind}.48xlarge" in node_rules(cluster.worker)[0]["values"]


def test_k5_sizes_reach_every_place_that_repeats_them():
    cluster = Cluster("roce", "--cpus", "40", "--memory", "256Gi", "--gpus-per-node", "4", "--nic-resource", "a.b/c=2")
    assert cluster.main["resources"]["limits"] == {"cpu": "40", "memory": "256Gi", "nvidia.com/gpu": "4", "a.b/c": "2"}
    assert cluster.group["rayStartParams"] == {"num-cpus": "40", "num-gpus": "4"}
    assert variables_of(cluster.head)["GPUS_PER_NODE"] == variables_of(cluster.worker)["GPUS_PER_NODE"] == "4"


def test_k6_storage_and_huge_pages_need_not_exist():
    plain, claimed = Cluster("p5"), Cluster("p5", "--claim", "shared", "--huge-pages", "512")
    for pod in "head", "worker":
        assert volume_at(getattr(plain, pod), "/data")["emptyDir"] == {}
        assert volume_at(getattr(claimed, pod), "/data")["persistentVolumeClaim"] == {"claimName": "shared"}
    assert "hugepages-2Mi" not in plain.main["resources"]["limits"]
    assert claimed.main["resources"]["limits"]["hugepages-2Mi"] == "512Mi"
    assert variables_of(plain.worker)["FI_EFA_USE_HUGE_PAGE"] == "0"


def test_k9_the_counts_are_the_recipes():
    whole = manifest("ray", "--instance-type", "p5en.48xlarge", "--recipe", RECIPE)
    assert whole["spec"]["workerGroupSpecs"][0]["replicas"] == 2
    assert "num_nodes is 2, but --nodes is 4" in refusal(*RAY, "--recipe", RECIPE, "--nodes", "4")


def test_k9_a_tag_is_pulled_afresh():
    assert Cluster().main["imagePullPolicy"] == "IfNotPresent"
    assert Cluster("p5", "--image", "nemo-rl:1").main["imagePullPolicy"] == "Always"
    assert "has no digest" in run(PROGRAM, *RAY, "--image", "nemo-rl:1").stderr


def test_k9_a_pod_starts_ray_in_the_profile_unless_its_version_differs(fakes):
    cluster = Cluster("p5en", "--deterministic")
    assert cluster.whole["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
    fakes.add("ray", '[[ $1 == --version ]] && echo "ray, version $HAVE" || echo "$NCCL_NET_PLUGIN $NCCL_ALGO"')
    env = {**fakes.env, "KUBERAY_GEN_RAY_START_CMD": """ray start --block --resources='{"a": 1}'"""}
    for pod in cluster.head, cluster.worker:
        assert start(pod, {**env, "HAVE": RAY_VERSION}).stdout.endswith("libnccl-net-ofi.so Ring\n")
        assert fakes.calls("ray")[-1] == ["start", "--block", '--resources={"a": 1}']
    ended = start(cluster.worker, {**env, "HAVE": RAY_VERSION + "0"}, status=64)
    assert f"for Ray {RAY_VERSION}, but the image has ray, version {RAY_VERSION}0" in ended.stderr


def test_a_pod_has_the_profiles_constants_but_nothing_that_its_node_decides():
    values = variables_of(Cluster("p5").worker)
    assert values["CROSSDOCK_PROVIDER"] == values["FI_PROVIDER"] == "efa"
    assert "NCCL_NET_PLUGIN" not in values


def test_a3_mega_has_its_daemon_and_defers_to_googles_script():
    cluster = Cluster("a3-mega")
    assert [container["name"] for container in cluster.worker["containers"]] == ["ray-worker", "tcpxo-daemon"]
    annotations = cluster.group["template"]["metadata"]["annotations"]
    assert len(json.loads(annotations["networking.gke.io/interfaces"])) == 9
    assert {"path": "/dev/nvidia7"} in yaml.safe_load(annotations["devices.gke.io/container.tcpxo-daemon"])
    assert "/usr/local/nvidia/lib64/nccl-env-profile.sh" in cluster.main["command"]
    command = Cluster("a3-mega", "--source", "/site.sh").main["command"]
    assert command.index("/usr/local/nvidia/lib64/nccl-env-profile.sh") < command.index("/site.sh")
    assert "--source" not in cluster.head["containers"][0]["command"]
    assert not [name for name in variables_of(cluster.worker) if name.startswith("NCCL_")]


def test_this_machines_environment_has_no_say(tmp_path):
    recipe = write(tmp_path / "recipe.yaml", "policy: {model_name: a/b}\ncluster: {num_nodes: '${oc.env:NNODES}'}")
    busy = {"NNODES": "2", "NCCL_DEBUG": "INFO", "LD_LIBRARY_PATH": "/mine", "FI_PROVIDER": "tcp", "HF_HOME": "/home"}
    for words in RAY, ["manifest", "slurm", *RAY[2:], "--deterministic"], [*PREP, "--recipe", RECIPE]:
        assert run(PROGRAM, *words, env=busy).stdout == run(PROGRAM, *words).stdout
    assert "only the job can resolve" in run(PROGRAM, *RAY, "--recipe", recipe, env=busy, status=64).stderr


def test_text_stays_text():
    pieces = ["$(NNODES)", "$", "$$", "(", "\n", "\r", ": ", " #", '"', "'", "\\", "---", "é", "\u2028", "no", "1e3"]
    generator = random.Random(7)
    values = {f"X{i}": "".join(generator.choices(pieces, k=i % 7)) for i in range(200)}
    cluster = Cluster("p5", *(word for name, value in values.items() for word in ("--env", f"{name}={value}")))
    assert values.items() <= variables_of(cluster.worker).items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--nodes", "0"], "from 1 to 4096"),
        (["--instance-type", "p4"], "give one of p5, p5en, a3-mega"),
        (["--instance-type", "p5", "--profile", "aws-efa-gda"], "for p5, give one of aws-efa, aws-efa-nogin, tcp"),
        (["--profile", "roce"], "for p5en"),
        (["--profile", "site.yaml"], "absolute path of a file on the nodes"),
        (["--instance-type", "a3-mega"], "give --tcpxo-image"),
        (["--gpus-per-node", "9"], "p5en has 8"),
        (["--name", "A\nb: c"], "small letters"),
        (["--image", "a b"], "give an image"),
        (["--image", "/images/a.sqsh"], "Enroot"),
        (["--mount", "/dev/shm/"], "needs for itself"),
        (["--mount", "/"], "absolute path"),
        (["--env", "NNODES=3"], "follows from --nodes"),
        (["--env", "A=1", "--secret", "A"], "a second time"),
        (["--env", "A=\udcff"], "not UTF-8"),
        (["--env", "NCCL_ALGO=Tree", "--deterministic"], "NCCL_ALGO"),
        (["--nic-resource", "nvidia.com/gpu"], "asked for twice"),
        (["--memory", "1Ti"], "whole number"),
        (["--ray-version", "2'; id; '"], "give a version"),
        (["--recipe", RECIPE, "--mount", "/fsx"], "outside the shared storage at /fsx"),
    ],
)
def test_bad_options_are_refused(words, message):
    assert message in refusal(*RAY, *words)


def test_a_misspelt_variable_is_noted_in_both_forms():
    ended = run(PROGRAM, *RAY, "--env", "NCCL_DEBGU=INFO", "--json")
    report = json.loads(ended.stdout)
    assert (report["format_version"], report["command"]) == (1, "manifest ray")
    assert yaml.safe_load(report["manifest"])["kind"] == "RayCluster"
    assert "NCCL_DEBUG" in report["notes"][0] and report["notes"][0] in ended.stderr


def test_p23_weights_are_staged_where_the_recipe_and_the_cluster_look(fakes):
    folder = yaml.safe_load(RECIPE.read_text())["policy"]["model_name"]
    job = manifest("data-prep", "--recipe", RECIPE, "--claim", "shared", "--revision", "a" * 40)
    pod = job["spec"]["template"]["spec"]
    start(pod, fakes.add("hf").env)
    assert fakes.calls("hf") == [["download", "Qwen/Qwen3-30B-A3B", "--local-dir", folder, "--revision", "a" * 40]]
    assert folder.startswith("/data/")
    assert volume_at(pod, "/data") == volume_at(Cluster("p5", "--recipe", RECIPE, "--claim", "shared").worker, "/data")
    assert pod["automountServiceAccountToken"] is False
    assert node_rules(pod) == node_rules(Cluster().head)


def test_a_model_that_goes_by_name_is_staged_in_the_clusters_cache(tmp_path):
    write(tmp_path / "base.yaml", "policy: {model_name: Qwen/Qwen3-30B-A3B}")
    recipe = write(tmp_path / "recipe.yaml", "\ufeffdefaults: base.yaml\r\n")
    pod = manifest("data-prep", "--recipe", recipe, "--claim", "shared")["spec"]["template"]["spec"]
    assert pod["containers"][0]["command"][-3:] == ["hf", "download", "Qwen/Qwen3-30B-A3B"]
    assert variables_of(pod)["HF_HOME"] == variables_of(Cluster().worker)["HF_HOME"] == "/data/huggingface"


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        ("/data/../etc/a/b", [], "outside the shared storage"),
        ("/data/weights", [], "give --model"),
        ("--help/x", [], "OWNER/NAME"),
        ("a/b", ["--model", "c/d"], "the recipe would load"),
        ("/data/models/a/b", ["--model", "c/d"], "would put other weights"),
        ("a/b", ["--revision", "a" * 40], "gets its main branch"),
        ("/data/models/a/b", ["--revision", "main"], "all 40 digits"),
        (None, [], "no policy.model_name"),
    ],
)
def test_weights_that_the_job_would_not_find_are_refused(tmp_path, model, words, message):
    recipe = write(tmp_path / "recipe.yaml", yaml.safe_dump({"policy": {"model_name": model}}))
    assert message in refusal(*PREP, "--recipe", recipe, *words)


def test_no_variable_shows_gpus_to_the_head():
    cluster = Cluster("p5en", "--env", "NVIDIA_VISIBLE_DEVICES=all")
    assert variables_of(cluster.head)["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert variables_of(cluster.worker)["NVIDIA_VISIBLE_DEVICES"] == "all"
