"""Real worker processes and the real command, on the tests' server."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
import uuid
from dataclasses import dataclass

from tests.support.waiting import eventually

PERDURE = [sys.executable, "-m", "perdure"]


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Process:
    def __init__(self, command, env, cwd, log):
        self.log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(command, env=env, cwd=cwd, stdout=output, stderr=output)

    @property
    def output(self):
        return self.log.read_text()

    @property
    def alive(self):
        return self.popen.poll() is None

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    async def exited(self):
        await eventually(lambda: not self.alive, timeout=60)
        return self.popen.returncode

    async def stop(self):
        self.signal(signal.SIGTERM)
        return await self.exited()


class Project:
    """A user's folder. `name` is unique, so that each test has a task queue of its own."""

    def __init__(self, folder, env, python=sys.executable):
        self.folder, self.name, self._python = folder, f"s{uuid.uuid4().hex[:8]}", python
        self.env = {**os.environ, **env, "STRATEGY": self.name}
        self.processes = []

    def write(self, file, source):
        (self.folder / file).write_text(textwrap.dedent(source))
        return file

    def spawn(self, *arguments, env=None):
        log = self.folder / f"process-{len(self.processes)}.log"
        command = [self._python, "-m", "perdure", *map(str, arguments)]
        self.processes.append(Process(command, self.env | (env or {}), self.folder, log))
        return self.processes[-1]

    async def worker(self, *arguments, env=None):
        """`perdure worker`, once it is serving."""
        process = self.spawn("worker", *arguments, env=env)
        await eventually(lambda: "Serving" in process.output or not process.alive, timeout=60)
        assert "Serving" in process.output, process.output
        return process

    async def perdure(self, *arguments, **options):
        return await self.python("-m", "perdure", *arguments, **options)

    async def python(self, *arguments, env=None, stdin=b""):
        process = await asyncio.create_subprocess_exec(
            self._python,
            *map(str, arguments),
            env=self.env | (env or {}),
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        out, err = await process.communicate(stdin)
        return Finished(process.returncode, out.decode(), err.decode())

    def close(self):
        for process in self.processes:
            process.kill()
            print(f"--- {process.log.name}\n{process.output[-4000:]}")
