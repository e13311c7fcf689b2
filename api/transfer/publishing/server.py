"""The control port of a publisher. Its first rank serves it, with a thread for each client."""

import logging
import socket
import threading
import uuid
from contextlib import suppress

from ...ir.errors import ShardplanError
from .connection import MOST_REQUEST_BYTES, Address, Connection, is_loopback, not_inherited
from .messages import (
    Answer,
    Drain,
    Endpoints,
    Fetch,
    Join,
    Joined,
    ListSubscribers,
    Member,
    Message,
    Offer,
    Pin,
    Question,
    Refusal,
    Renew,
    Request,
    Store,
)
from .versions import Versions

logger = logging.getLogger("shardplan")

# Limits for connections that have not yet shown the token. The oldest makes room for a new one.
_GREETING_SECONDS, _MOST_STRANGERS = 10, 256


class Server:
    """Hands out the offer, and tells subscribers which version to read."""

    def __init__(self, address: Address, token: bytes, timeout: float, offer: Offer) -> None:
        self.versions, self.endpoints = Versions(timeout), Endpoints(ranks=())
        self._token, self._timeout, self._ranks = token, timeout, offer.ranks
        self._offer, self.name = offer.model_dump_json(exclude_none=True).encode(), uuid.uuid4().hex
        try:
            family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            if not (token or is_loopback(str(place[0]))):
                raise ShardplanError(
                    f"{address} is not on loopback, so anyone there could read the weights; "
                    "pass a secret token= to the publisher and its subscribers."
                )
            self._listener = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
        except (OSError, UnicodeError) as error:
            raise ShardplanError(
                f"The publisher cannot listen on {address} ({error}); name a free port on the "
                "host of its first rank."
            ) from None
        self.address = Address(*not_inherited(self._listener).getsockname()[:2])
        self._lock = threading.Lock()
        self._threads: dict[Connection, threading.Thread] = {}
        self._strangers: dict[Connection, None] = {}
        self._closing = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="shardplan-port", daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                connection = Connection(self._listener.accept()[0], "A client")
            except OSError:  # such as too many open files
                self._closing.wait(0.05)
                continue
            thread = threading.Thread(
                target=self._serve, args=[connection], name="shardplan-client", daemon=True
            )
            with self._lock:
                if len(self._strangers) >= _MOST_STRANGERS:
                    self._strangers.pop(oldest := next(iter(self._strangers)))
                    oldest.interrupt()
                self._threads[connection], self._strangers[connection] = thread, None
            thread.start()

    def _serve(self, connection: Connection) -> None:
        joined = None
        try:
            connection.admit(self._token, min(self._timeout, _GREETING_SECONDS))
            with self._lock:
                self._strangers.pop(connection, None)
            while True:
                text = connection.receive_text(MOST_REQUEST_BYTES, None)
                request = connection.parse(text, Request).root
                if isinstance(request, Join):
                    if joined or request.rank >= request.ranks:
                        raise ShardplanError("a connection joins once, as a rank of its job.")
                    joined = request
                connection.send(self._answer(request, joined, connection.own_host), self._timeout)
        except ShardplanError as error:
            logger.debug("Closed a connection on the control port: %s", error)
            cause = "it has closed." if self._closing.is_set() else str(error)[:1000]
            with suppress(ShardplanError):
                connection.send(Refusal(refusal=cause), self._timeout)
        finally:
            if joined:
                self.versions.leave(joined.subscriber)
            with self._lock:
                self._strangers.pop(connection, None)
                del self._threads[connection]
                connection.close()

    def _answer(self, request: Question, joined: Join | None, own_host: str) -> Message | bytes:
        versions = self.versions
        match request:
            case Fetch(what=what):
                return self._offer if what == "offer" else self.endpoints
            case Join(subscriber=name, rank=rank, ranks=ranks):
                versions.join(name, rank, Member(ranks=ranks, reaches=own_host))
                return Joined(publisher=self.name, timeout=self._timeout)
            case Pin(pull=pull, after=after) if joined:
                return versions.pin(joined.subscriber, pull, after, request.seconds)
            case Renew(is_done=is_done) if joined:
                versions.renew(joined.subscriber, joined.rank, is_done=is_done)
                return Answer()
            case ListSubscribers(after=after):
                return versions.subscribers(after, request.seconds)
            case Store(subscriber=name, key=key, value=value):
                if value is not None:
                    versions.put(name, key, value, 4 * self._ranks)
                    return Answer()
                value = versions.get(name, key, request.seconds)
                return Answer(yes=value is not None, value=value or b"")
            case Drain():
                return Answer(yes=request.publisher != self.name or versions.drain(request.seconds))
        raise ShardplanError("the connection has not joined a subscriber.")

    def close(self) -> None:
        self._closing.set()
        self.versions.close()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the wait in accept
        self._acceptor.join(1)
        self._listener.close()
        with self._lock:
            threads = list(self._threads.values())
            for connection in self._threads:
                connection.interrupt()
        for thread in threads:
            thread.join()
