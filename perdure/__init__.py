"""Run an agent's strategy graph as a Temporal workflow.

Each name is loaded when it is first used, so that defining a strategy imports no Temporal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.client.client import Client, connect, embedded
    from perdure.client.collecting import Collected
    from perdure.client.erasing import Erasure
    from perdure.client.errors import (
        RunBlocked,
        RunCanceled,
        RunExists,
        RunFailed,
        RunRejected,
        RunStopped,
    )
    from perdure.client.run import Run
    from perdure.client.streaming import (
        DataEvent,
        LogEvent,
        ResetEvent,
        StatusEvent,
        StreamEvent,
        TextEvent,
    )
    from perdure.client.views import Effect, LogEntry, RollbackPlan, RunSummary, Status
    from perdure.versions.views import CheckReport, MigrateReport, VersionsReport
    from perdure.worker import Worker
    from perdure_activities.facts import Fact
    from perdure_activities.store.protocol import Store
    from perdure_strategies.agents.history import Summary, Window
    from perdure_strategies.agents.messages import Message, ToolCall
    from perdure_strategies.agents.models import Model, Prices
    from perdure_strategies.agents.planner import Plan
    from perdure_strategies.agents.tools import MCPTools, Tool, ToolError, tool
    from perdure_strategies.context import Context, NodeError
    from perdure_strategies.decisions import ApprovalRequest, Decision
    from perdure_strategies.errors import (
        DefinitionError,
        Fail,
        InvalidValue,
        NotDone,
        PerdureError,
        PermanentError,
        RetryAfter,
        Unavailable,
    )
    from perdure_strategies.manifest import END, START
    from perdure_strategies.memory import Concept
    from perdure_strategies.strategy import Strategy
    from perdure_strategies.usage import Budget, Usage
    from perdure_worker.journal import RunNotFound
    from perdure_worker.plugin import Plugin
    from perdure_worker.telemetry.logs import LogFilter
    from perdure_workflows.machine.run import Verdict

_MODULES = {
    "perdure_activities.facts": "Fact",
    "perdure_strategies.memory": "Concept",
    "perdure.client.streaming": "DataEvent LogEvent ResetEvent StatusEvent StreamEvent TextEvent",
    "perdure.client.client": "Client connect embedded",
    "perdure.client.collecting": "Collected",
    "perdure.client.erasing": "Erasure",
    "perdure.client.errors": "RunBlocked RunCanceled RunExists RunFailed RunRejected RunStopped",
    "perdure.client.run": "Run",
    "perdure.client.views": "Effect LogEntry RollbackPlan RunSummary Status",
    "perdure.versions.views": "CheckReport MigrateReport VersionsReport",
    "perdure.worker": "Worker",
    "perdure_activities.store.protocol": "Store",
    "perdure_strategies.agents.history": "Summary Window",
    "perdure_strategies.agents.messages": "Message ToolCall",
    "perdure_strategies.agents.models": "Model Prices",
    "perdure_strategies.agents.planner": "Plan",
    "perdure_strategies.agents.tools": "MCPTools Tool ToolError tool",
    "perdure_strategies.context": "Context NodeError",
    "perdure_strategies.decisions": "ApprovalRequest Decision",
    "perdure_strategies.errors": "DefinitionError Fail InvalidValue NotDone PerdureError "
    "PermanentError RetryAfter Unavailable",
    "perdure_strategies.manifest": "END START",
    "perdure_strategies.strategy": "Strategy",
    "perdure_strategies.usage": "Budget Usage",
    "perdure_worker.journal": "RunNotFound",
    "perdure_worker.plugin": "Plugin",
    "perdure_worker.telemetry.logs": "LogFilter",
    "perdure_workflows.machine.run": "Verdict",
}

__all__ = [
    "END",
    "START",
    "ApprovalRequest",
    "Budget",
    "CheckReport",
    "Client",
    "Collected",
    "Concept",
    "Context",
    "DataEvent",
    "Decision",
    "DefinitionError",
    "Effect",
    "Erasure",
    "Fact",
    "Fail",
    "InvalidValue",
    "LogEntry",
    "LogEvent",
    "LogFilter",
    "MCPTools",
    "Message",
    "MigrateReport",
    "Model",
    "NodeError",
    "NotDone",
    "PerdureError",
    "PermanentError",
    "Plan",
    "Plugin",
    "Prices",
    "ResetEvent",
    "RetryAfter",
    "RollbackPlan",
    "Run",
    "RunBlocked",
    "RunCanceled",
    "RunExists",
    "RunFailed",
    "RunNotFound",
    "RunRejected",
    "RunStopped",
    "RunSummary",
    "Status",
    "StatusEvent",
    "Store",
    "Strategy",
    "StreamEvent",
    "Summary",
    "TextEvent",
    "Tool",
    "ToolCall",
    "ToolError",
    "Unavailable",
    "Usage",
    "Verdict",
    "VersionsReport",
    "Window",
    "Worker",
    "connect",
    "embedded",
    "tool",
]

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'perdure' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return list(__all__)
