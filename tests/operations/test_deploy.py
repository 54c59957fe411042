"""The files in deploy/: real validators read them, and their commands run as plain processes.

No container is built or started, and no cluster is asked.
"""

import asyncio
import base64
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import perdure
from perdure_workflows.temporal.binary import find_temporal, install_from_conda_forge
from perdure_workflows.temporal.ports import free_port
from tests.operations.collector import the_root
from tests.operations.probing import get
from tests.support.postgres import postgres
from tests.support.waiting import eventually

__all__ = ["postgres"]

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KUBERNETES = DEPLOY / "kubernetes"
TOOLS = Path(sys.executable).parent
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
TOKEN = "a-token-for-this-test"
SECRETS = {
    "PERDURE_KEYS": f"k1:{base64.b64encode(bytes(32)).decode()}",
    "PERDURE_API_TOKENS": f"ada:view+approve:{TOKEN}",
}
PASSWORDS = {"POSTGRES_PASSWORD": "one", "STORE_PASSWORD": "two"}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def succeeds(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pod(name):
    workload = next(yaml.safe_load_all((KUBERNETES / f"{name}.yaml").read_text()))
    return workload["spec"]["template"]["spec"]


def test_the_dockerfile_passes_hadolint_and_does_not_end_as_root():
    succeeds(TOOLS / "hadolint", DEPLOY / "Dockerfile")
    last_stage = (DEPLOY / "Dockerfile").read_text().rpartition("FROM ")[2]
    assert "\nUSER 10001:10001\n" in last_stage


def test_the_manifests_fit_the_kubernetes_schemas():
    files = sorted(KUBERNETES.glob("*.yaml"))
    resources = [each for file in files for each in yaml.safe_load_all(file.read_text())]
    report = succeeds(TOOLS / "kubernetes-validate", "--strict", *files)
    assert report.count("INFO") == len(resources) > 0


def test_compose_accepts_its_file_and_insists_on_the_secrets():
    compose = install_from_conda_forge("docker-compose").parent.rglob("docker-compose")
    command = [next(filter(Path.is_file, compose)), "-f", DEPLOY / "compose.yaml"]
    command += ["--env-file", os.devnull, "--profile", "gate", "config", "--format", "json"]
    assert "set it in deploy/.env" in run(*command, env={}).stderr
    services = json.loads(succeeds(*command, env=SECRETS | PASSWORDS))["services"].values()
    assert {port["host_ip"] for each in services for port in each.get("ports", ())} == {"127.0.0.1"}
    mounts = [mount for each in services for mount in each.get("volumes", ())]
    assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")


def test_the_collectors_pipelines_name_only_what_it_defines():
    config = yaml.safe_load((DEPLOY / "compose" / "collector.yaml").read_text())
    for pipeline in config["service"]["pipelines"].values():
        assert all(set(names) <= config[kind].keys() for kind, names in pipeline.items())


def test_the_namespace_script_makes_a_namespace_and_can_run_again(temporal, name):
    path = f"{find_temporal().parent}:{os.defpath}"
    env = {**os.environ, "PATH": path, "TEMPORAL_ADDRESS": temporal.address}
    env["TEMPORAL_NAMESPACE"] = name
    for _ in range(2):
        succeeds("sh", DEPLOY / "compose" / "namespace.sh", env=env)
    described = succeeds("temporal", "operator", "namespace", "describe", "-n", name, env=env)
    assert "720h" in described


@pytest.mark.parametrize(("verdict", "code"), [("Complete", 0), ("FailureTarget Failed", 1)])
def test_a_rollout_goes_ahead_only_if_the_check_passes(tmp_path, verdict, code):
    """kubectl is a stand-in here, which keeps what is applied and gives the Job's verdict."""
    kubectl = tmp_path / "kubectl"
    kubectl.write_text(
        f"#!/bin/sh\ncase $1 in apply) (echo ---; cat) >>applied;; get) echo {verdict};; esac\n"
    )
    kubectl.chmod(0o755)
    done = run(KUBERNETES / "rollout.sh", "shop/app:2", env={"PATH": f"{tmp_path}:{os.defpath}"})
    assert done.returncode == code, done.stderr
    applied = yaml.safe_load_all((tmp_path / "applied").read_text())
    pods = [
        each["spec"]["template"]["spec"] for each in applied if "template" in each.get("spec", {})
    ]
    started = [(pod["containers"][0]["name"], pod["containers"][0]["image"]) for pod in pods]
    names = ["check"] if code else ["check", "worker", "api"]
    assert started == [(name, "shop/app:2") for name in names]


def from_compose(name):
    """A service's arguments, its settings, and the paths that are probed."""
    service = COMPOSE[name]
    probe = service.get("healthcheck", {"test": [""]})["test"][-1]
    port = next((v for k, v in service["environment"].items() if k.endswith("_PORT")), None)
    paths = [probe.partition(f":{port}")[2].removesuffix("')")] if probe else []
    return service["command"], service["environment"], paths


def from_kubernetes(name):
    [container] = pod(name)["containers"]
    settings = yaml.safe_load((KUBERNETES / "settings.yaml").read_text())["data"]
    settings |= {each["name"]: each["value"] for each in container.get("env", ())}
    probes = [probe["httpGet"] for key, probe in container.items() if key.endswith("Probe")]
    ports = {each["name"]: str(each["containerPort"]) for each in container.get("ports", ())}
    listens = {value for key, value in settings.items() if key.endswith("_PORT")}
    assert {ports[probe["port"]] for probe in probes} == listens
    return container["args"], settings, [probe["path"] for probe in probes]


@pytest.mark.slow
@pytest.mark.parametrize("described", [from_kubernetes, from_compose])
async def test_the_deployed_commands_gate_serve_and_stop(
    described, project, temporal, store_url, collector, monkeypatch
):
    def here(name):
        """As described, but with every address moved to this test's own servers on loopback."""
        arguments, settings, paths = described(name)
        port = free_port()
        env = {key: value for key, value in settings.items() if value is not None}
        env |= {key: str(port) for key in env if key.endswith("_PORT")}
        env |= {key: "127.0.0.1" for key in env if key.endswith("_HOST")}
        env |= {"TEMPORAL_ADDRESS": temporal.address, "PERDURE_STORE": store_url}
        env |= {"PERDURE_API_URL": f"http://127.0.0.1:{port}", **collector.env, **SECRETS}
        return arguments, env, port, paths

    async def started(name):
        arguments, env, port, paths = here(name)
        process = project.spawn(*arguments, env=env)
        await eventually(lambda: "Serving" in process.output or not process.alive, timeout=60)
        assert process.alive, process.output

        async def healthy():
            host = {"Host": f"192.0.2.7:{port}"}  # A kubelet names the pod's own address.
            return {(await get(port, path, host))[0] for path in paths} == {200}

        await eventually(healthy)
        return process, port

    async def gate():
        arguments, env, _, _ = here("check")
        return await project.perdure(*arguments, env=env)

    app = (DEPLOY / "app" / "app.py").read_text().replace('"expense"', repr(project.name))
    project.write("app.py", app)
    (worker, _), (api, port) = await asyncio.gather(started("worker"), started("api"))
    monkeypatch.setenv("PERDURE_KEYS", SECRETS["PERDURE_KEYS"])
    client = await perdure.connect(temporal.address, store=store_url)
    expense = await client.start(project.name, {"amount_cents": 500})
    assert (await expense.wait()).status == "waiting"
    status, text = await get(port, f"/api/runs/{expense.id}", {"Authorization": f"Bearer {TOKEN}"})
    assert (status, json.loads(text)["status"]) == (200, "waiting")
    # A sign-in's code, which the check of the API's spans below must not find.
    assert (await get(port, "/?code=from-the-issuer"))[0] == 200

    async def listed():
        return [each async for each in client.runs(strategy=project.name, only_open=True)]

    await eventually(listed)  # The gate finds runs in Temporal's list, which lags.
    assert (await gate()).code == 0
    project.write("app.py", app.replace("amount_cents", "total"))
    refused = await gate()
    assert (refused.code, expense.id in refused.out + refused.err) == (1, True)

    await expense.approve(by="ada")
    await expense.result()
    assert await asyncio.gather(worker.stop(), api.stop()) == [0, 0]
    spans = [
        span for span in collector.spans if span.attributes.get("perdure.run.id") == expense.id
    ]
    assert the_root(spans).resource["service.name"] == "perdure-worker"
    served = [span for span in collector.spans if span.resource["service.name"] == "perdure-api"]
    assert [span.attributes["url.path"] for span in served] == [f"/api/runs/{expense.id}"]
    assert f'"run_id": "{expense.id}"' in worker.output


def test_a_worker_has_time_to_finish_its_steps_before_it_is_killed():
    limits = {
        from_compose: int(COMPOSE["worker"]["stop_grace_period"].removesuffix("s")),
        from_kubernetes: pod("worker")["terminationGracePeriodSeconds"],
    }
    for described, seconds in limits.items():
        assert int(described("worker")[1]["PERDURE_GRACEFUL_TIMEOUT"]) < seconds


@pytest.mark.slow
def test_the_database_script_gives_the_store_a_database_and_none_of_temporals(postgres, name):
    url = postgres.new_database()
    script = (DEPLOY / "compose" / "databases.sql").read_text()
    # The tests' server already has a role of that name.
    script = "CREATE DATABASE temporal;\n" + script.replace("perdure", name)
    psql = [postgres._programs / "psql", url, "--no-psqlrc", "-qAt", "-v", "ON_ERROR_STOP=1"]
    succeeds(*psql, input=script, env=PASSWORDS)
    allowed = f"has_database_privilege('{name}', datname, 'CONNECT')"
    query = f"SELECT datname FROM pg_database WHERE {allowed} AND datname ~ '^(temporal|{name})'"
    assert succeeds(*psql, input=query).split() == [name]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_images_build_stage_installs_a_working_command(tmp_path):
    stage = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").split("\nFROM ")[1]
    (work := tmp_path / "src").mkdir()
    venv = tmp_path / "venv"
    for verb, _, rest in (line.partition(" ") for line in stage.splitlines()):
        if verb == "COPY":
            *sources, target = rest.split()
            for source in (ROOT / each for each in sources):
                (shutil.copytree if source.is_dir() else shutil.copy)(source, work / target)
        elif verb == "RUN":
            command = rest.replace("/opt/venv", shlex.quote(str(venv)))
            succeeds(
                "sh", "-c", command, cwd=work, env={**os.environ, "PATH": f"{TOOLS}:{os.defpath}"}
            )
    assert "review" in succeeds(venv / "bin" / "perdure", "graph", DEPLOY / "app" / "app.py")
    extras = "perdure.api.app, psycopg, opentelemetry.exporter.otlp.proto.http.trace_exporter"
    succeeds(venv / "bin" / "python", "-c", f"import {extras}, mcp, boto3")
