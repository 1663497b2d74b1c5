"""Validation of the files in docker/ against their published schemas, and the server's options and routes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from layerserve.cli.serve import serve

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCKER_DIRECTORY = REPOSITORY_ROOT / "docker"
RESOURCES = {
    resource["kind"]: resource
    for path in sorted(DOCKER_DIRECTORY.glob("kubernetes/*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
}


@pytest.mark.external
def test_kubernetes_resources_match_published_schemas():
    import kubernetes_validate

    # No package ships KServe's schema, but a runtime's containers and volumes have the schema of a pod's.
    runtime = RESOURCES["ServingRuntime"]
    spec = {key: runtime["spec"][key] for key in ("containers", "volumes")}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": runtime["metadata"], "spec": spec}
    for resource in {**RESOURCES, "ServingRuntime": pod}.values():
        assert kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.external
def test_compose_file_matches_published_schema():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    result = subprocess.run([*command, DOCKER_DIRECTORY / "compose.yaml"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_kubernetes_resources_have_consistent_references():
    deployment = RESOURCES["Deployment"]
    pod = deployment["spec"]["template"]
    assert RESOURCES["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert deployment["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert RESOURCES["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    claims = [volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"] if "persistentVolumeClaim" in volume]
    assert claims == [{"claimName": RESOURCES["PersistentVolumeClaim"]["metadata"]["name"]}]


def test_manifests_variables_arguments_and_probes_exist_on_server(server):
    text = "".join(path.read_text() for path in [REPOSITORY_ROOT / "Dockerfile", *DOCKER_DIRECTORY.rglob("*.yaml")])
    valid_variables = {parameter.envvar for parameter in serve.params} | {
        "LAYERSERVE_CPU_LEVEL",
        "LAYERSERVE_KERNEL_CACHE",
    }
    assert set(re.findall(r"LAYERSERVE_\w+", text)) <= valid_variables
    [container] = RESOURCES["ServingRuntime"]["spec"]["containers"]
    options = serve.make_context("serve", list(container["args"])).params
    assert options["port"] == container["ports"][0]["containerPort"]
    probe_paths = set(re.findall(r"path: (/\S+)", text))
    assert {path: server.client.get(path).status_code for path in probe_paths} == dict.fromkeys(probe_paths, 200)
