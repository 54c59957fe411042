"""Renders the API's responses as valid JSON, and its errors as one sentence under `detail`."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from perdure.api.oidc import BadToken
from perdure_protocol.errors import PerdureError, Unavailable
from perdure_workflows.runs.errors import RunExists
from perdure_workflows.temporal.requests import RunNotFound

_STATUSES = {BadToken: 401, RunNotFound: 404, RunExists: 409, Unavailable: 503}


class Problem(BaseModel):
    detail: str


class Answer(JSONResponse):
    def render(self, content: Any) -> bytes:
        # A state may hold NaN, which JSON lacks, and which FastAPI would write as null.
        plain = content.model_dump() if isinstance(content, BaseModel) else content
        return to_json(plain, inf_nan_mode="strings")


def problem_for(error: Exception) -> Answer:
    if isinstance(error, HTTPException):
        return Answer({"detail": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, e['loc']))[:100]}: {e['msg']}" for e in error.errors()[:5])
        return Answer({"detail": f"The request is not valid. {'; '.join(faults)}."}, 422)
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return Answer({"detail": str(error)}, status, headers)


def explain_errors(app: FastAPI) -> None:
    async def expected(request: Request, error: Exception) -> Answer:
        return problem_for(error)

    async def unexpected(request: Request, error: Exception) -> Answer:
        return Answer({"detail": "Perdure's API has a fault. Its log has the cause."}, 500)

    for kind in (HTTPException, RequestValidationError, PerdureError):
        app.add_exception_handler(kind, expected)
    app.add_exception_handler(Exception, unexpected)
