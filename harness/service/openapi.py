"""The OpenAPI description of the routes, with the limits of the service that gives it."""

from typing import Any

import msgspec

from harness.core.settings import RUN_WIDE, TYPES
from harness.core.version import __version__
from harness.service import messages
from harness.service.limits import MAX_BATCH, MAX_BODY_BYTES, MAX_IDS, MAX_WAIT_S, Limits

Schema = dict[str, Any]

_TEXT = {"type": "string"}
_REFERENCE = "#/components/schemas/{name}"
# They have no defaults here, since what a job leaves out comes from its problem or the service's config.
_JobSettings = msgspec.defstruct(
    "Settings",
    [(name, kind, msgspec.UNSET) for name, kind in TYPES.items() if name not in RUN_WIDE],
    forbid_unknown_fields=True,
)
_ERRORS = {
    400: "A field or a parameter is wrong",
    401: "The token is missing or wrong",
    404: "The job is unknown, or has expired",
    408: "The body came too slowly",
    409: "The key belongs to a job with other contents",
    413: f"A source or a list is over its limit, or the body is over {MAX_BODY_BYTES // 2**20} MiB",
    429: "The queue is full, or too many requests wait. Send it again after Retry-After seconds",
    503: "The disk fails, or the queue is full and nothing can be judged. See Retry-After",
}
_DESCRIPTIONS = {
    "Submit job": "Takes one job, and answers with 200 if it has ended, or else with 202.",
    "Submit batch": f'Takes `{{"jobs": [...]}}` with up to {MAX_BATCH} jobs, and accepts all or none.',
    "Poll jobs": 'Takes `{"ids": [...]}`, and gives the ended `jobs` and the `unknown` ids.',
    "Get job": "Gives the job.",
    "Cancel job": "Kills the job's worker. Its rows are `skipped`, with the reason `cancelled`.",
    "Get log": "Gives the last part of an ended job's log.",
    "Get health": "Gives the queue, the judges and the machine, or 503 while nothing can be judged.",
    "Get metrics": "Gives metrics for Prometheus.",
    "Get OpenAPI": "Gives every route, field and limit as OpenAPI 3.1.",
}
_ID = {"name": "id", "in": "path", "required": True, "schema": _TEXT}
_WAIT = {
    "name": "wait",
    "in": "query",
    "description": "Seconds to hold the answer back while there is no result",
    "schema": {"type": "number", "minimum": 0, "maximum": MAX_WAIT_S, "default": 0},
}


def describe(limits: Limits) -> Schema:
    job, jobs, batch, ids, polled = map(_named, ("Job", "Jobs", "Batch", "Poll", "Polled"))
    refusals = (400, 408, 409, 413, 429, 503)

    def accepted(schema: Schema) -> dict[int, Schema]:
        return {200: _json("Ended", schema), 202: _json("Accepted, and not ended yet", schema)}

    health = {200: _json("Judging", _named("Health")), 503: _json("Not judging", _named("Health"))}
    polling = {200: _json("Those that ended", polled)}
    paths = {
        "/v1/jobs": {"post": _route("Submit job", accepted(job), refusals, [_WAIT], _named("Task"))},
        "/v1/batches": {"post": _route("Submit batch", accepted(jobs), refusals, [_WAIT], batch)},
        "/v1/poll": {"post": _route("Poll jobs", polling, (400, 408, 413, 429), [_WAIT], ids)},
        "/v1/jobs/{id}": {
            "get": _route("Get job", {200: _json("The job", job)}, (400, 404, 429), [_ID, _WAIT]),
            "delete": _route("Cancel job", {200: _json("The job, ended", job)}, (400, 404, 503), [_ID]),
        },
        "/v1/jobs/{id}/log": {"get": _route("Get log", {200: _plain("Its end")}, (404,), [_ID])},
        "/health": {"get": _route("Get health", health)},
        "/metrics": {"get": _route("Get metrics", {200: _plain("For Prometheus")})},
        "/openapi.json": {"get": _route("Get OpenAPI", {200: _json("This", {"type": "object"})})},
    }
    about = f"At most {limits.queue} jobs are open. A job expires {limits.keep_s / 3600:g} h after it ends."
    return {
        "openapi": "3.1.0",
        "info": {"title": "kernelgauge", "version": __version__, "description": about},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": _schemas(limits),
        },
    }


def _schemas(limits: Limits) -> dict[str, Schema]:
    requests = (messages.Task, messages.Batch, messages.Poll, _JobSettings)
    answers = (messages.Jobs, messages.Polled, messages.Health, messages.Error)
    _, schemas = msgspec.json.schema_components((*requests, *answers), ref_template=_REFERENCE)
    schemas["Task"]["properties"]["settings"] = {"anyOf": [_named("Settings"), {"type": "null"}]}
    schemas["Batch"]["properties"]["jobs"] |= {"items": _named("Task"), "maxItems": limits.batch}
    schemas["Poll"]["properties"]["ids"]["maxItems"] = MAX_IDS
    for name in ("timeout", "timing_budget_s"):
        seconds = schemas["Settings"]["properties"][name]
        seconds["maximum"] = min(seconds["maximum"], limits.timeout_s)
    return schemas


def _route(
    summary: str,
    answers: dict[int, Schema],
    refusals: tuple[int, ...] = (),
    parameters: list[Any] | None = None,
    body: Schema | None = None,
) -> Schema:
    answers = answers | {code: _json(_ERRORS[code], _named("Error")) for code in (401, *refusals)}
    return {
        "summary": summary,
        "description": _DESCRIPTIONS[summary],
        "operationId": summary.lower().replace(" ", "_"),  # a method's name in generated clients
        "parameters": parameters or [],
        "responses": {str(code): answers[code] for code in sorted(answers)},
    } | ({"requestBody": _json("JSON", body) | {"required": True}} if body else {})


def _json(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _plain(description: str) -> Schema:
    return {"description": description, "content": {"text/plain": {"schema": _TEXT}}}


def _named(name: str) -> Schema:
    return {"$ref": _REFERENCE.format(name=name)}
