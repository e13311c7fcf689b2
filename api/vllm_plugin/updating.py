"""Takes a vLLM engine through a whole update, from its own process or over HTTP."""

import inspect
import json
import time
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from ..ir.errors import ShardplanError, brief

# The engine serves between two questions, so it never waits for a version itself.
_POLL_SECONDS = 0.2
SPOILED = "The engine's weights are spoiled until an update succeeds."


def update(llm: Any, version: int | None = None, timeout: float | None = None) -> int | None:
    """Give an engine a version, clear its caches, and return the version's number.

    `llm` is an `LLM`, or the URL of `vllm serve`. Without a `version`, it is the newest one, which
    must be newer than the engine's. Returns None if none comes within `timeout` seconds.
    """
    from ..transfer.publishing.connection import checked_count, checked_wait

    engine = _Served(llm) if isinstance(llm, str) else _InProcess(llm)
    version = None if version is None else checked_count(version, "version")
    deadline = time.monotonic() + checked_wait(timeout)
    while engine.ask("poll", version) is None:
        if (left := deadline - time.monotonic()) <= 0:
            return None
        time.sleep(min(left, _POLL_SECONDS))
    engine.pause()
    try:
        pulled = engine.ask("update", version)
    except ShardplanError as error:
        if SPOILED not in str(error):
            engine.resume()
        raise
    engine.start_again(str(pulled))
    engine.resume()
    return pulled


class _InProcess:
    """An `LLM`, which does nothing between its caller's calls."""

    def __init__(self, llm: Any) -> None:
        if not hasattr(llm, "llm_engine") or inspect.iscoroutinefunction(llm.collective_rpc):
            raise ShardplanError(f"llm is {brief(llm)}; pass vLLM's LLM, or a server's URL.")
        self._llm = llm

    def ask(self, step: str, version: int | None) -> int | None:
        try:
            answers = self._llm.collective_rpc("shardplan", args=(step, version))
        except Exception as error:  # vLLM passes on only the text of a worker's error
            raise ShardplanError(str(error)) from None
        return _version_in(answers)

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def start_again(self, version: str) -> None:
        """Drop all that the old weights have computed, and label what follows."""
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise ShardplanError("vLLM has the new weights, but cannot clear its prefix cache.")
        self._llm.reset_mm_cache()
        self._llm.llm_engine.reset_encoder_cache()
        self._llm.update_weight_version(version)


class _Served:
    """A server with vLLM's routes for development."""

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ShardplanError(f"{brief(url)} is not a URL; write it like http://node1:8000.")
        self._url = url.rstrip("/").removesuffix("/v1")

    def _post(self, route: str, **body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        try:
            with urlopen(Request(self._url + route, json.dumps(body).encode(), headers)) as answer:
                return json.loads(answer.read() or "null")
        except HTTPError as error:
            cause = error.read().decode(errors="replace")
            if error.code == 404:
                cause = "it has no such route; start it with VLLM_SERVER_DEV_MODE=1."
            raise ShardplanError(f"The server at {self._url} refuses {route}: {cause}") from None
        except OSError as error:
            raise ShardplanError(f"No server answers at {self._url} ({error}).") from None

    def ask(self, step: str, version: int | None) -> int | None:
        answer = self._post("/collective_rpc", method="shardplan", args=[step, version])
        return _version_in(answer["results"])

    def pause(self) -> None:
        self._post("/pause?mode=keep&clear_cache=false")

    def resume(self) -> None:
        self._post("/resume")

    def start_again(self, version: str) -> None:
        """Drop all that the old weights have computed, and label what follows."""
        answer = self._post("/reset_prefix_cache?reset_running_requests=true&reset_external=true")
        if answer and not answer.get("success", True):
            raise ShardplanError("vLLM has the new weights, but cannot clear its prefix cache.")
        self._post("/reset_mm_cache")
        self._post("/reset_encoder_cache")
        self._post("/update_weight_version", new_version=version)


def _version_in(answers: list[dict[str, Any]]) -> int | None:
    """Return the version that all workers name, or None if one has none."""
    if faults := [answer["fault"] for answer in answers if "fault" in answer]:
        raise ShardplanError(max(faults, key=lambda fault: SPOILED in fault))
    versions = {answer["version"] for answer in answers}
    if len(versions - {None}) > 1:
        raise ShardplanError(f"The workers have different versions; name one. {SPOILED}")
    return None if None in versions else versions.pop()
