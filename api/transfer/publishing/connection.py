"""A connection to a publisher's port. Both sides prove the token before anything else is sent."""

import hmac
import ipaddress
import math
import os
import secrets
import socket
import struct
import threading
import time
import weakref
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from ...ir.errors import ShardplanError, brief
from ...ir.limits import MAX_FILE_BYTES
from ...ir.protocol import PROTOCOL
from ...ir.serialize import LayoutsOfAFile
from .messages import Greeting, Message, Question, Refusal, Transport

_SOCKETS: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def not_inherited(own: socket.socket) -> socket.socket:
    """Keep a forked child, such as a DataLoader's worker, from holding a socket open."""
    _SOCKETS.add(own)
    return own


def _close_all() -> None:
    for own in list(_SOCKETS):
        own.close()


os.register_at_fork(after_in_child=_close_all)


Expected = TypeVar("Expected", bound=BaseModel)

MOST_REQUEST_BYTES, _MOST_GREETING_BYTES = 2**16, 2**10
_LENGTH_BYTES = 4
_RETRY_SECONDS = 0.05


class Unreachable(ShardplanError):
    """Nobody answers at an address."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def checked_address(text: Any) -> Address:
    host, _, port = text.strip().rpartition(":") if isinstance(text, str) else ("", "", "")
    if not host or "/" in host or not (port.isascii() and port.isdecimal()) or int(port) >= 2**16:
        raise ShardplanError(
            f"The address {brief(text)} is not host:port; write it like node0:29600."
        )
    return Address(host.removeprefix("[").removesuffix("]"), int(port))


def checked_timeout(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e8:
        raise ShardplanError(f"The timeout is {brief(timeout)}, but must be seconds above 0.")
    return float(timeout)


def checked_token(token: Any) -> bytes:
    """Return a token as bytes, which are empty for None. An error never quotes the token."""
    if token is not None and not (isinstance(token, str | bytes) and token):
        raise ShardplanError("The token must be text that is not empty, or None.")
    return token.encode() if isinstance(token, str) else token or b""


def checked_wait(timeout: Any) -> float:
    """Return how long a call may wait, which is for ever if `timeout` is None."""
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise ShardplanError(f"The timeout is {brief(timeout)}, but must be seconds, or None.")
    return float(timeout)


def checked_count(number: Any, what: str) -> int:
    if isinstance(number, bool) or not isinstance(number, Integral) or not 0 <= int(number) < 2**62:
        raise ShardplanError(f"The {what} is {brief(number)}, but must be an integer from 0 on.")
    return int(number)


def checked_transport(name: Any) -> Transport | None:
    """Return the transport that a caller asks for, or None for "auto"."""
    if name not in ("auto", "tcp", "gloo", "nixl"):
        raise ShardplanError(f"The transport {brief(name)} is unknown; use auto, tcp or nixl.")
    return None if name == "auto" else "nixl" if name == "nixl" else "tcp"


def resolved(address: Address) -> tuple[int, Any]:
    """Return the family and the socket address at which to listen."""
    try:
        family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from None
    return family, place


def cannot_listen(address: Address, error: Exception) -> ShardplanError:
    return ShardplanError(
        f"The publisher cannot listen on {address} ({error}); name a free port on the host of its "
        "first rank."
    )


def is_loopback(host: str) -> bool:
    """Tell whether a numeric address is this machine's own."""
    return ipaddress.ip_address(host).is_loopback


class Connection:
    """One end of a connection, for messages and raw bytes. Any failure raises ShardplanError."""

    def __init__(self, connected: socket.socket, peer: str) -> None:
        self.socket, self._peer = not_inherited(connected), peer
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.own_host: str = connected.getsockname()[0]

    def send(self, message: Message | bytes, timeout: float) -> None:
        text = message if isinstance(message, bytes) else message.model_dump_json().encode()
        self.send_bytes(len(text).to_bytes(_LENGTH_BYTES) + text, timeout)

    def send_bytes(self, data: bytes | memoryview, timeout: float | None) -> None:
        try:
            self.socket.settimeout(timeout)
            self.socket.sendall(data)
        except OSError as error:
            raise self._lost(error) from None

    def receive_into(self, memory: memoryview, timeout: float) -> None:
        """Fill memory. The timeout is for each part of it, so a slow link is no failure."""
        try:
            # With Python's own timeout, each call would take only what has come so far.
            self.socket.settimeout(None)
            limit = struct.pack("ll", *divmod(math.ceil(timeout * 1e6), 10**6))
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            while memory:
                if not (size := self.socket.recv_into(memory, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("it closed the connection")
                memory = memory[size:]
        except BlockingIOError:
            raise self._lost(TimeoutError("timed out")) from None
        except OSError as error:
            raise self._lost(error) from None

    def receive_text(self, most_bytes: int, timeout: float | None) -> bytes:
        """Wait for a message, for ever if there is no `timeout`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        length = int.from_bytes(self._exactly(_LENGTH_BYTES, deadline))
        if length > most_bytes:
            raise ShardplanError(
                f"{self._peer} sent {length:,} bytes, above the limit of {most_bytes:,}."
            )
        return self._exactly(length, deadline)

    def parse(self, text: bytes, kind: type[Expected]) -> Expected:
        try:
            return kind.model_validate_json(text, context=LayoutsOfAFile())
        except ValidationError:
            with suppress(ValidationError):
                cause = Refusal.model_validate_json(text).refusal
                raise ShardplanError(f"{self._peer} refuses: {cause}") from None
            raise ShardplanError(f"{self._peer} sent no valid {kind.__name__.lower()}.") from None

    def _exactly(self, size: int, deadline: float | None) -> bytes:
        data = bytearray()
        try:
            while len(data) < size:
                self.socket.settimeout(deadline and max(deadline - time.monotonic(), 1e-3))
                if not (part := self.socket.recv(min(size - len(data), 2**20))):
                    raise ConnectionError("it closed the connection")
                data += part
        except OSError as error:
            raise self._lost(error) from None
        return bytes(data)

    def _lost(self, error: OSError) -> ShardplanError:
        return Unreachable(f"{self._peer} is gone or stalled ({error.strerror or error}).")

    def admit(self, token: bytes, timeout: float) -> None:
        """Greet a client, and raise unless it has the token and this release's protocol."""
        nonce = secrets.token_hex(16)
        self.send(Greeting(protocol=PROTOCOL, nonce=nonce), timeout)
        theirs = self._greeting(timeout)
        if token and not hmac.compare_digest(theirs.proof or "", _proof(token, "client", nonce)):
            raise ShardplanError("the token is wrong or missing; pass the publisher's own.")
        proof = _proof(token, "publisher", theirs.nonce)
        self.send(Greeting(protocol=PROTOCOL, nonce=nonce, proof=proof), timeout)

    def introduce(self, token: bytes, timeout: float) -> None:
        """Prove the token to a publisher, without sending it, and have it prove the same."""
        nonce, proof = secrets.token_hex(16), _proof(token, "client", self._greeting(timeout).nonce)
        self.send(Greeting(protocol=PROTOCOL, nonce=nonce, proof=proof), timeout)
        theirs = self._greeting(timeout).proof or ""
        if not hmac.compare_digest(theirs, _proof(token, "publisher", nonce)):
            raise ShardplanError(f"{self._peer} does not have this token; give both jobs the same.")

    def _greeting(self, timeout: float) -> Greeting:
        greeting = self.parse(self.receive_text(_MOST_GREETING_BYTES, timeout), Greeting)
        if greeting.protocol != PROTOCOL:
            raise ShardplanError(
                f"{self._peer} speaks protocol {brief(greeting.protocol)}, and this job "
                f"{PROTOCOL!r}; install the same release of shardplan for both."
            )
        return greeting

    def interrupt(self) -> None:
        """Wake any thread that waits for a message. Sending remains possible."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def abort(self) -> None:
        """Wake any thread that waits to receive or to send. Nothing more is sent."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.socket.close()


def _proof(token: bytes, role: str, nonce: str) -> str:
    return hmac.new(token, f"{role} {nonce}".encode(), "sha256").hexdigest()


class Client(Connection):
    """A connection to a publisher.

    Given the event `until`, it retries until that is set or the `deadline` passes. With none,
    it retries for `timeout`.
    """

    def __init__(
        self,
        address: Address,
        token: bytes,
        timeout: float,
        until: threading.Event | None = None,
        deadline: float = math.inf,
    ) -> None:
        self.timeout = timeout
        deadline = time.monotonic() + timeout if deadline == math.inf else deadline
        while True:
            try:
                connected = socket.create_connection(address, timeout)
                self.host: str = connected.getpeername()[0]  # which fails if it has been reset
                break
            except OSError as error:
                if not until or until.wait(_RETRY_SECONDS) or time.monotonic() > deadline:
                    raise Unreachable(
                        f"No publisher answers at {address} ({error.strerror or error}); "
                        "start one, or check the address."
                    ) from None
        super().__init__(connected, f"The publisher at {address}")
        try:
            self.introduce(token, timeout)
        except BaseException:
            self.close()
            raise

    def ask_for_text(self, question: Question) -> bytes:
        self.send(question, self.timeout)
        return self.receive_text(MAX_FILE_BYTES, self.timeout + question.seconds)

    def answer(self, kind: type[Expected]) -> Expected:
        """Receive the answer to a question that has been sent."""
        return self.parse(self.receive_text(MAX_FILE_BYTES, self.timeout), kind)

    def ask(self, kind: type[Expected], question: Question) -> Expected:
        return self.parse(self.ask_for_text(question), kind)
