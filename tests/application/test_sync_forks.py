"""Clients and stores that were made before a fork work on both sides of it."""

import os
import subprocess
import sys

import pytest

from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.application.blocking.shop import paid
from tests.conftest import ROOT
from tests.store.test_bucket import bucket, endpoint
from tests.support.postgres import postgres

__all__ = ["bucket", "endpoint", "postgres"]


def printed_by(program, *arguments, env):
    module = "tests.application.blocking.forking"
    quiet = "-Wignore:This process:DeprecationWarning"  # Python 3.12 warns of forks with threads.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, quiet, "-m", module, program, *arguments],
        env={**os.environ, "PYTHONPATH": path, **env},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def test_a_client_and_its_runs_work_in_parent_child_and_grandchild(project, bank):
    printed = printed_by("everything_goes_on", env=project.env)
    assert "began before the process forked" in printed and "At exit: completed" in printed
    assert paid(bank) == [f"{project.name}-{id}" for id in ("child", "early", "grandchild", "late")]


@pytest.mark.slow
def test_async_clients_and_workers_work_in_a_child(project, bank):
    printed_by("async_clients", env=project.env)
    assert paid(bank) == [f"{project.name}-child"]


def test_a_child_does_not_wait_for_a_lock_that_a_call_of_the_parent_held(project):
    assert printed_by("while_the_client_holds_a_lock", env=project.env) == f"{project.name}-child\n"


@pytest.mark.slow
def test_a_child_says_that_temporal_is_down_and_can_start_the_embedded_server(tmp_path):
    try:
        assert "cannot connect to 127.0.0.1" in printed_by("without_a_server", env={})
    finally:
        EmbeddedServer(tmp_path / ".perdure").stop()


@pytest.mark.slow
def test_a_child_with_no_temporary_folder_works_or_says_what_to_do(project):
    [said] = printed_by("without_a_folder_to_copy_to", env=project.env).splitlines()
    assert "Set TMPDIR" in said


@pytest.mark.slow
def test_many_forks_in_the_middle_of_other_threads_calls(project):
    assert printed_by("under_load", "40", env=project.env) == ""


def test_a_childs_writes_to_sqlite_outlive_the_parents_connection(store_url):
    kept = printed_by("store_outlives_the_parents_connection", env={"PERDURE_STORE": store_url})
    assert kept == "first parent second\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "s3"])
def test_a_busy_store_works_in_children_whose_exits_do_it_no_harm(kind, store_url, request):
    if kind == "postgres":
        store_url = request.getfixturevalue("postgres").new_database()
    bucket = request.getfixturevalue("bucket") if kind == "s3" else None
    assert printed_by("store_under_load", env={"PERDURE_STORE": store_url}) == ""
    assert bucket is None or len(list(bucket.objects.filter(Prefix="runs/value-child"))) == 3
