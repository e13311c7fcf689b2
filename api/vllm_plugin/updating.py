"""Takes a vLLM engine through a whole update, from its own process or over HTTP."""

import inspect
import json
import math
import time
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from ..ir.errors import ShardplanError, brief

# The engine serves between two questions, so it never waits for a version itself.
_POLL_SECONDS = 0.2
# How long past the deadline a server may take to answer a question.
_GRACE_SECONDS = 10
SPOILED = "The engine's weights are spoiled until an update succeeds."

Answers = list[dict[str, Any]]


def update(llm: Any, version: int | None = None, timeout: float | None = None) -> int | None:
    """Give an engine a version, clear its caches, and return the version's number.

    `llm` is an `LLM`, or the URL of `vllm serve`. Without a `version`, it is the newest one, which
    must be newer than the engine's. Returns None if none comes within `timeout` seconds.
    """
    from ..transfer.publishing.connection import checked_count, checked_wait

    engine = _Served(llm) if isinstance(llm, str) else _InProcess(llm)
    version = None if version is None else checked_count(version, "version")
    deadline = time.monotonic() + checked_wait(timeout)
    while (found := _wait_for(engine, version, deadline)) is not None:
        engine.pause()
        try:
            _checked(engine.ask("update", found))
        except ShardplanError as error:
            if SPOILED in str(error):
                raise
            engine.clear_caches()  # with data parallelism, some engines may have the new weights
            engine.resume()
            if version is None and " is gone " in str(error):  # a newer one has just replaced it
                continue
            raise
        engine.clear_caches()
        engine.label(str(found))
        engine.ask("finish", found)
        engine.resume()
        return found
    return None


def _wait_for(engine: "_InProcess | _Served", version: int | None, deadline: float) -> int | None:
    """Return the version that all workers can pull, once there is one, or None at the deadline."""
    answered = time.monotonic()
    while True:
        answers = _checked(
            engine.ask("poll", version, deadline - time.monotonic() + _GRACE_SECONDS)
        )
        versions, now = [answer["version"] for answer in answers], time.monotonic()
        if None not in versions:
            return int(max(versions))
        if now >= deadline:
            return None
        if not (patience := max(answer.get("patience") or 0 for answer in answers)):
            answered = now
        elif deadline == math.inf and now > answered + patience:
            raise ShardplanError(f"No publisher has answered the engine for {patience:g} s.")
        time.sleep(min(deadline - now, _POLL_SECONDS))


def _checked(answers: Answers) -> Answers:
    if faults := [answer["fault"] for answer in answers if "fault" in answer]:
        raise ShardplanError(max(faults, key=lambda fault: SPOILED in fault))
    return answers


class _InProcess:
    """An `LLM`, which does nothing between its caller's calls."""

    def __init__(self, llm: Any) -> None:
        if not hasattr(llm, "llm_engine") or inspect.iscoroutinefunction(llm.collective_rpc):
            raise ShardplanError(f"llm is {brief(llm)}; pass vLLM's LLM, or a server's URL.")
        self._llm = llm

    def ask(self, step: str, version: int | None, timeout: float = math.inf) -> Answers:
        try:
            answers: Answers = self._llm.collective_rpc("shardplan", args=(step, version))
        except Exception as error:  # vLLM passes on only the text of a worker's error
            raise ShardplanError(str(error)) from None
        return answers

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def clear_caches(self) -> None:
        """Drop all that the old weights have computed."""
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise ShardplanError("vLLM cannot clear its prefix cache; call update again.")
        self._llm.reset_mm_cache()
        self._llm.llm_engine.reset_encoder_cache()

    def label(self, version: str) -> None:
        self._llm.update_weight_version(version)


class _Served:
    """A server with vLLM's routes for development."""

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ShardplanError(f"{brief(url)} is not a URL; write it like http://node1:8000.")
        self._url = url.rstrip("/").removesuffix("/v1")

    def _post(self, route: str, timeout: float = math.inf, **body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = Request(self._url + route, json.dumps(body).encode(), headers)
        try:
            with urlopen(request, timeout=None if timeout == math.inf else timeout) as answer:
                return json.loads(answer.read() or "null")
        except HTTPError as error:
            cause = error.read().decode(errors="replace")
            if error.code == 404:
                cause = "it has no such route; start it with VLLM_SERVER_DEV_MODE=1."
            raise ShardplanError(f"The server at {self._url} refuses {route}: {cause}") from None
        except OSError as error:
            raise ShardplanError(f"No server answers at {self._url} ({error}).") from None

    def ask(self, step: str, version: int | None, timeout: float = math.inf) -> Answers:
        answer = self._post("/collective_rpc", timeout, method="shardplan", args=[step, version])
        return list(answer["results"])

    def pause(self) -> None:
        self._post("/pause?mode=keep&clear_cache=false")

    def resume(self) -> None:
        self._post("/resume")

    def clear_caches(self) -> None:
        """Drop all that the old weights have computed."""
        answer = self._post("/reset_prefix_cache?reset_running_requests=true&reset_external=true")
        if answer and not answer.get("success", True):
            raise ShardplanError("vLLM cannot clear its prefix cache; call update again.")
        self._post("/reset_mm_cache")
        self._post("/reset_encoder_cache")

    def label(self, version: str) -> None:
        self._post("/update_weight_version", new_version=version)
