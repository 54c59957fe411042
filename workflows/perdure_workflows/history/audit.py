"""Checks that, in each workflow task of a history, the machine asks for what the workflow did.

Without this, a reader whose rules differ from the worker's would silently misreport the run.
"""

import copy
from collections.abc import Iterable
from typing import NamedTuple

from pydantic_core import from_json, to_json

from perdure_protocol.errors import Unavailable
from perdure_protocol.jobs import Call
from perdure_protocol.records import Json
from perdure_workflows.machine.outputs import Abandon, Output, Publish, Schedule


class Activity(NamedTuple):
    """The parts of a job that the audit compares. Wording and optional fields are left out."""

    name: str
    task: str
    key: str | None
    state: bytes

    @classmethod
    def of(cls, name: str, job: Json) -> "Activity":
        place = job.get("place", {})
        return cls(name, job["task"]["is"], place.get("key"), to_json(place.get("state")))

    @classmethod
    def call(cls, name: str) -> "Activity":
        """Someone else's activity, whose history has only its own arguments."""
        return cls(name, Call.tag, None, b"")


class Audit:
    def __init__(self, run_id: str) -> None:
        self._run_id, self._task = run_id, 0
        self._jobs: dict[int, Schedule] = {}
        self._abandoned: set[int] = set()
        self._status: str | None = None
        self._recorded_status: str | None = None

    def copy(self) -> "Audit":
        other = copy.copy(self)
        other._jobs = dict(self._jobs)
        return other

    def expect(self, task: int, outputs: Iterable[Output]) -> None:
        """Notes the machine's outputs for the workflow task that completed at event `task`."""
        self._task, self._jobs, self._abandoned = task, {}, set()
        self._status = self._recorded_status = None
        for output in outputs:
            match output:
                case Schedule():
                    self._jobs[output.job.number] = output
                case Abandon():
                    self._abandoned.add(output.job)
                case Publish():
                    self._status = output.summary.status

    def scheduled(self, number: int, recorded: Activity) -> None:
        found = f"job {number}, '{recorded.name}'"
        if (output := self._jobs.pop(number, None)) is None:
            raise self._disagreement(found, "no such job")
        name, foreign = output.job.name, isinstance(output.job.task, Call)
        asked = Activity.call(name) if foreign else Activity.of(name, from_json(output.data))
        for part, theirs, ours in zip(Activity._fields, recorded, asked, strict=True):
            if theirs != ours:
                raise self._disagreement(found, f"'{asked.name}', with another {part}")

    def published(self, status: str) -> None:
        self._recorded_status = status

    def finish(self) -> None:
        """Checks that history showed all the task's outputs, bar jobs that it also abandoned."""
        for number in sorted(self._jobs.keys() - self._abandoned):
            raise self._disagreement("no job", f"job {number}, '{self._jobs[number].job.name}'")
        if self._status != self._recorded_status:
            found, asked = (
                f"the status '{status}'" if status else "no new status"
                for status in (self._recorded_status, self._status)
            )
            raise self._disagreement(found, asked)

    def _disagreement(self, found: str, asked: str) -> Unavailable:
        return Unavailable(
            f"Run {self._run_id} cannot be read: after event {self._task} its history has {found}, "
            f"where the rules of this Perdure give {asked}. Read it with the release that its "
            "workers have."
        )
