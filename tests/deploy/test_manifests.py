"""The Kubernetes manifests and the compose file, against their schemas and against the daemon."""

import re
from urllib.parse import urlsplit

import pytest

from deploy.manifests import (
    DEPLOY,
    container,
    documents,
    flag_values,
    image_command,
    manifest_files,
    resource,
    tool,
)
from support.daemon import run_program

COMPOSE = DEPLOY / "containers/compose.yaml"


def test_every_manifest_meets_its_schema(tmp_path):
    files = manifest_files()
    assert {path.name for path in DEPLOY.glob("kubernetes/*")} == {
        "kustomization.yaml",
        *(f.name for f in files),
    }
    report = run_program(tool("kubernetes-validate"), "--strict", *files).stdout
    assert report.count("INFO") == sum(len(documents(path)) for path in files), report
    misspelled = tmp_path / "daemon.yaml"
    misspelled.write_text(files[0].read_text().replace("readinessProbe", "readyProbe"))
    assert "readyProbe" in run_program(tool("kubernetes-validate"), "--strict", misspelled, status=1).stdout


def test_the_compose_file_meets_its_schema_and_has_every_flavor():
    run_program(tool("check-jsonschema"), "--builtin-schema", "vendor.compose-spec", COMPOSE)
    flavors = {service["build"]["args"]["FLAVOR"] for service in documents(COMPOSE)[0]["services"].values()}
    stages = (DEPLOY / "containers/Containerfile").read_text()
    assert (
        flavors == set(re.findall(r"AS toolchain-(\w+)", stages)) == set(re.findall(r"AS base-(\w+)", stages))
    )


def test_a_drain_ends_before_the_kill():
    image = image_command("ENTRYPOINT")
    pod = resource("StatefulSet")["spec"]["template"]["spec"]
    drain = int(flag_values(image + container("StatefulSet")["args"])["--drain-timeout"])
    assert 0 < drain < pod["terminationGracePeriodSeconds"]
    for service in documents(COMPOSE)[0]["services"].values():
        drain = int(flag_values(image + service["command"])["--drain-timeout"])
        assert 0 < drain < int(service["stop_grace_period"].removesuffix("s"))


def test_a_dead_daemons_breaker_opens_while_a_request_has_tries_left():
    """test_router.py notices the lack only in those runs in which the router happens to insist."""
    flags = flag_values(container("Deployment")["args"])
    assert int(flags["--cb-failure-threshold"]) < int(flags["--retry-max-retries"])


def test_the_routers_image_has_the_release_that_is_tested():
    (pin,) = re.findall(r"vllm-router==\S+", (DEPLOY / "containers/Containerfile.router").read_text())
    assert pin in (DEPLOY.parent / "tests/requirements-clients.txt").read_text().splitlines()


@pytest.mark.parametrize("origin", ["kubernetes", "compose"])
def test_the_daemon_takes_the_flags_and_answers_the_probes(rig, tmp_path, origin):
    pod = container("StatefulSet")
    words = pod["args"] if origin == "kubernetes" else documents(COMPOSE)[0]["services"]["mixed"]["command"]
    flags = image_command("ENTRYPOINT")[2:] + words[1:]
    health_check = urlsplit(image_command("HEALTHCHECK")[-1])
    assert int(flag_values(flags)["--port"]) == pod["ports"][0]["containerPort"] == health_check.port
    here = {
        "--host=0.0.0.0": "--host=127.0.0.1",
        "--port=8080": "--port=0",
        "--kv-dir=/kv": f"--kv-dir={tmp_path}",
    }
    rig.add_hip()
    daemon = rig.serve(*(here.get(flag, flag) for flag in flags))
    probes = [pod[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    assert {daemon.get(path).status for path in [*probes, health_check.path]} == {200}
    (metric,) = resource("HorizontalPodAutoscaler")["spec"]["metrics"]
    assert f"# TYPE {metric['pods']['metric']['name']} gauge" in daemon.get("/metrics").body.decode()
