"""A listening port that serves only those who prove the token, with a thread for each."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ...ir.errors import ShardplanError
from .connection import Address, Connection, cannot_listen, is_loopback, not_inherited, resolved
from .messages import Refusal

logger = logging.getLogger("shardplan")

# Limits for connections that have not yet shown the token. The oldest makes room for a new one.
_GREETING_SECONDS, _MOST_STRANGERS = 10, 256
# How long the threads have to tell their clients that the port closes.
_PARTING_SECONDS = 0.5


class Port:
    """Calls `serve` with each connection that has the token. Its error is sent as a refusal."""

    def __init__(
        self, address: Address, token: bytes, timeout: float, serve: Callable[[Connection], None]
    ) -> None:
        self._token, self._timeout, self._serve = token, timeout, serve
        family, place = resolved(address)
        if not (token or is_loopback(place[0])):
            raise ShardplanError(
                f"{address} is not on loopback, so anyone there could read the weights; "
                "pass a secret token= to the publisher and its subscribers."
            )
        try:
            self._listener = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise cannot_listen(address, error) from None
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
                target=self._admit, args=[connection], name="shardplan-client", daemon=True
            )
            with self._lock:
                if len(self._strangers) >= _MOST_STRANGERS:
                    self._strangers.pop(oldest := next(iter(self._strangers)))
                    oldest.interrupt()
                self._threads[connection], self._strangers[connection] = thread, None
            thread.start()

    def _admit(self, connection: Connection) -> None:
        try:
            connection.admit(self._token, min(self._timeout, _GREETING_SECONDS))
            with self._lock:
                self._strangers.pop(connection, None)
            self._serve(connection)
        except Exception as error:  # whatever a client does, the trainer goes on
            logger.debug("Closed a connection to %s: %r", self.address, error)
            cause = "it has closed." if self._closing.is_set() else str(error)[:1000]
            with suppress(ShardplanError):
                connection.send(Refusal(refusal=cause), self._timeout)
        finally:
            with self._lock:
                self._strangers.pop(connection, None)
                del self._threads[connection]
                connection.close()

    def close(self) -> None:
        self._closing.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends the wait in accept
        self._acceptor.join(1)
        self._listener.close()
        with self._lock:
            threads = dict(self._threads)
            for connection in threads:
                connection.interrupt()
        for connection, thread in threads.items():
            thread.join(_PARTING_SECONDS)
            with self._lock:
                if connection in self._threads:  # it is sending to a client that has frozen
                    connection.abort()
            thread.join()
