"""A real PostgreSQL for the tests, which listens only on a socket in a private folder."""

import os
import pwd
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from perdure_workflows.temporal.binary import install_from_conda_forge


def find_programs(folder):
    on_path = [Path(found).resolve()] if (found := shutil.which("postgres")) else []
    on_debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), reverse=True)
    for postgres in on_path + on_debian:
        if postgres.with_name("initdb").exists():
            return postgres.parent
    # Under root it runs as another user, who cannot read root's cache.
    return install_from_conda_forge("postgresql", cache=folder if os.geteuid() == 0 else None)


class Postgres:
    def __init__(self, folder):
        self.folder = folder
        self._programs = find_programs(folder)
        self._account = {}
        if os.geteuid() == 0:
            self._hand_over_to_nobody()
        self._run(
            "initdb", "--username=perdure", "--auth=trust", "--no-locale", "--no-sync", "-EUTF8"
        )

    def start(self):
        options = f"-c listen_addresses='' -k '{self.folder}' -p 5432 -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://perdure@/{database}?host={self.folder}&port=5432"

    def _hand_over_to_nobody(self):
        """PostgreSQL refuses to run as root."""
        nobody = pwd.getpwnam("nobody")
        self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._programs / program, "--pgdata=data", *arguments],
            cwd=self.folder,
            env={"PATH": os.defpath, "LC_ALL": "C"},
            capture_output=True,
            text=True,
            **self._account,
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="session")
def postgres():
    # Not in pytest's folder: only its owner may enter that, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="pg-") as folder:
        server = Postgres(Path(folder))
        server.start()
        yield server
        server.stop()
