"""Run an agent's strategy graph as a Temporal workflow.

Each name is loaded when it is first used, so that defining a strategy imports no Temporal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.client.client import Client
    from perdure.client.connecting import connect, embedded
    from perdure.client.run import Run
    from perdure.worker import Worker
    from perdure_protocol.decisions import ApprovalRequest, Decision
    from perdure_protocol.errors import (
        DefinitionError,
        Fail,
        InvalidValue,
        NotDone,
        PerdureError,
        PermanentError,
        RetryAfter,
        Unavailable,
    )
    from perdure_protocol.manifest import END, START
    from perdure_protocol.position import NodeError
    from perdure_protocol.run import Verdict
    from perdure_protocol.store_records import Fact
    from perdure_protocol.usage import Budget, Usage
    from perdure_store.interface import Store
    from perdure_strategies.agents.images import Image
    from perdure_strategies.agents.messages import Message, ToolCall
    from perdure_strategies.agents.models import Model, Prices
    from perdure_strategies.agents.planner import Plan
    from perdure_strategies.agents.questions import ask_user
    from perdure_strategies.agents.shortening import Summary, Window
    from perdure_strategies.agents.tools import MCPTools, Tool, ToolError, tool
    from perdure_strategies.context import Context, current
    from perdure_strategies.graph.queues import Queue
    from perdure_strategies.memory import Concept
    from perdure_strategies.state.merging import Merge
    from perdure_strategies.strategy import Strategy
    from perdure_worker.plugin import Plugin
    from perdure_worker.telemetry.logs import LogFilter
    from perdure_workflows.replay.prompts import SentRequest
    from perdure_workflows.replay.views import ReplayedRun, ReplayReport
    from perdure_workflows.runs.bulk import BulkReport
    from perdure_workflows.runs.causes import CauseGroup
    from perdure_workflows.runs.erasing import Erasure
    from perdure_workflows.runs.errors import (
        RunBlocked,
        RunCanceled,
        RunExists,
        RunFailed,
        RunRejected,
        RunStopped,
    )
    from perdure_workflows.runs.garbage import Collected
    from perdure_workflows.runs.schedules import Schedule
    from perdure_workflows.runs.spending import UsageReport
    from perdure_workflows.runs.streaming import (
        DataEvent,
        LogEvent,
        ResetEvent,
        StatusEvent,
        StreamEvent,
        TextEvent,
    )
    from perdure_workflows.runs.views import (
        Effect,
        LogEntry,
        Receipt,
        RollbackPlan,
        RunSummary,
        Status,
        UntakenEvent,
    )
    from perdure_workflows.temporal.requests import RunNotFound
    from perdure_workflows.versions.views import CheckReport, MigrateReport, VersionsReport

_MODULES = {
    "perdure.client.client": "Client",
    "perdure.client.connecting": "connect embedded",
    "perdure.client.run": "Run",
    "perdure.worker": "Worker",
    "perdure_protocol.decisions": "ApprovalRequest Decision",
    "perdure_protocol.errors": "DefinitionError Fail InvalidValue NotDone PerdureError "
    "PermanentError RetryAfter Unavailable",
    "perdure_protocol.manifest": "END START",
    "perdure_protocol.position": "NodeError",
    "perdure_protocol.run": "Verdict",
    "perdure_protocol.store_records": "Fact",
    "perdure_protocol.usage": "Budget Usage",
    "perdure_store.interface": "Store",
    "perdure_strategies.agents.images": "Image",
    "perdure_strategies.agents.messages": "Message ToolCall",
    "perdure_strategies.agents.models": "Model Prices",
    "perdure_strategies.agents.planner": "Plan",
    "perdure_strategies.agents.questions": "ask_user",
    "perdure_strategies.agents.shortening": "Summary Window",
    "perdure_strategies.agents.tools": "MCPTools Tool ToolError tool",
    "perdure_strategies.context": "Context current",
    "perdure_strategies.graph.queues": "Queue",
    "perdure_strategies.memory": "Concept",
    "perdure_strategies.state.merging": "Merge",
    "perdure_strategies.strategy": "Strategy",
    "perdure_worker.plugin": "Plugin",
    "perdure_worker.telemetry.logs": "LogFilter",
    "perdure_workflows.replay.prompts": "SentRequest",
    "perdure_workflows.replay.views": "ReplayedRun ReplayReport",
    "perdure_workflows.runs.bulk": "BulkReport",
    "perdure_workflows.runs.causes": "CauseGroup",
    "perdure_workflows.runs.erasing": "Erasure",
    "perdure_workflows.runs.errors": "RunBlocked RunCanceled RunExists RunFailed RunRejected "
    "RunStopped",
    "perdure_workflows.runs.garbage": "Collected",
    "perdure_workflows.runs.schedules": "Schedule",
    "perdure_workflows.runs.spending": "UsageReport",
    "perdure_workflows.runs.streaming": "DataEvent LogEvent ResetEvent StatusEvent StreamEvent "
    "TextEvent",
    "perdure_workflows.runs.views": "Effect LogEntry Receipt RollbackPlan RunSummary Status "
    "UntakenEvent",
    "perdure_workflows.temporal.requests": "RunNotFound",
    "perdure_workflows.versions.views": "CheckReport MigrateReport VersionsReport",
}

__all__ = [
    "END",
    "START",
    "ApprovalRequest",
    "Budget",
    "BulkReport",
    "CauseGroup",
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
    "Image",
    "InvalidValue",
    "LogEntry",
    "LogEvent",
    "LogFilter",
    "MCPTools",
    "Merge",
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
    "Queue",
    "Receipt",
    "ReplayReport",
    "ReplayedRun",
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
    "Schedule",
    "SentRequest",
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
    "UntakenEvent",
    "Usage",
    "UsageReport",
    "Verdict",
    "VersionsReport",
    "Window",
    "Worker",
    "ask_user",
    "connect",
    "current",
    "embedded",
    "tool",
]

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'perdure' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return list(__all__)
