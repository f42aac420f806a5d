"""The cloud and Kubernetes files, read offline."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from tests.clusters.support import CLUSTERS

KUBERNETES = CLUSTERS / "kubernetes"
OBJECTS = {
    one["kind"]: one for file in KUBERNETES.glob("*.yaml") for one in yaml.safe_load_all(file.read_text())
}
DOCKERFILE = (KUBERNETES / "Dockerfile").read_text()


@pytest.fixture(params=["aws", "gcp"])
def launcher(request):
    return yaml.safe_load((CLUSTERS / f"{request.param}.yaml").read_text())


def test_a_launcher_file_fits_rays_schema(launcher):
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(launcher, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(launcher | {"auth_mode": "tokens"}, schema)


def test_a_launcher_file_asks_for_a_token_and_leaves_nothing_to_rays_open_defaults(launcher):
    assert launcher["auth_mode"] == "token"
    network = {"aws": "SecurityGroupIds", "gcp": "networkInterfaces"}[launcher["provider"]["type"]]
    assert all(node["node_config"][network] for node in launcher["available_node_types"].values())
    head = launcher["head_start_ray_commands"][-1].split()
    assert {"--dashboard-host=127.0.0.1", "--disable-usage-stats", "RAY_USAGE_STATS_REPORT_URL=off"} <= {
        *head
    }


@pytest.mark.parametrize("file", sorted(CLUSTERS.rglob("*.yaml")), ids=lambda file: file.name)
def test_nothing_is_open_to_the_world(file):
    assert not re.search(
        r"0\.0\.0\.0|::/0|LoadBalancer|NodePort|host(Port|Network)|ipBlock", file.read_text()
    )


def test_the_rayjob_asks_for_a_token_and_admits_only_its_namespace_and_the_operator():
    job, policy = OBJECTS["RayJob"], OBJECTS["NetworkPolicy"]
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert job["spec"]["rayClusterSpec"]["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert (policy["metadata"]["namespace"], policy["spec"]["podSelector"]) == (
        job["metadata"]["namespace"],
        {},
    )
    own, operator = policy["spec"]["ingress"]
    assert own == {"from": [{"podSelector": {}}]}
    assert operator["from"][0]["namespaceSelector"]["matchLabels"]
    assert [port["port"] for port in operator["ports"]] == [8265]


def test_a_retry_of_the_rayjob_finds_its_run_folder_on_every_node():
    job = OBJECTS["RayJob"]["spec"]
    *_, experiment, option, out = shlex.split(job["entrypoint"])
    assert job["backoffLimit"] > 0
    assert option == "--out"
    assert (CLUSTERS.parent / Path(experiment).relative_to("/home/rayfl")).exists()
    for group in (job["rayClusterSpec"]["headGroupSpec"], *job["rayClusterSpec"]["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        [mount], [volume] = pod["containers"][0]["volumeMounts"], pod["volumes"]
        assert Path(out).is_relative_to(mount["mountPath"])
        assert volume == {
            "name": mount["name"],
            "persistentVolumeClaim": {"claimName": OBJECTS["PersistentVolumeClaim"]["metadata"]["name"]},
        }


def test_the_image_copies_what_exists_and_every_file_names_one_ray(launcher):
    sources = [source for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.M) for source in line.split()]
    assert "rayfl" in sources
    assert all((CLUSTERS.parent / source).exists() for source in sources)
    version = OBJECTS["RayJob"]["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"ARG RAY_VERSION={version}\n" in DOCKERFILE
    assert f"ray=={version} " in launcher["setup_commands"][-1]
