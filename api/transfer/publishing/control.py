"""The control port of a publisher, which its first rank serves."""

import uuid

from ...ir.errors import ShardplanError
from .connection import MOST_REQUEST_BYTES, Address, Connection
from .messages import (
    Answer,
    DataPorts,
    Drain,
    Fetch,
    Holds,
    Join,
    Joined,
    Message,
    Offer,
    Pin,
    Question,
    Renew,
    Request,
)
from .ports import Port
from .versions import Versions


class ControlServer:
    """Hands out the offer, and tells subscribers which version to read and where."""

    def __init__(self, address: Address, token: bytes, timeout: float, offer: Offer) -> None:
        self.versions, self.data_ports = Versions(offer, timeout), DataPorts(ranks=())
        self._offer, self.name = offer.model_dump_json(exclude_none=True).encode(), uuid.uuid4().hex
        self._timeout = timeout
        self._port = Port(address, token, timeout, self._serve)
        self.address = self._port.address

    def _serve(self, connection: Connection) -> None:
        joined = None
        try:
            while True:
                text = connection.receive_text(MOST_REQUEST_BYTES, None)
                request = connection.parse(text, Request).root
                if isinstance(request, Join):
                    if joined or request.rank >= request.ranks:
                        raise ShardplanError("a connection joins once, as a rank of its job.")
                    joined = request
                connection.send(self._answer(request, joined), self._timeout)
        finally:
            if joined:
                self.versions.leave(joined.subscriber)

    def _answer(self, request: Question, joined: Join | None) -> Message | bytes:
        versions = self.versions
        match request:
            case Fetch(what=what):
                return self._offer if what == "offer" else self.data_ports
            case Join(subscriber=name, ranks=ranks):
                versions.join(name, ranks)
                return Joined(publisher=self.name, timeout=self._timeout)
            case Pin() if joined:
                return versions.pin(joined.subscriber, request)
            case Renew(is_done=is_done) if joined:
                versions.renew(joined.subscriber, joined.rank, is_done=is_done)
                return Answer()
            case Holds(subscriber=name, serial=serial):
                if request.publisher == self.name:
                    versions.note_held(name, serial)
                return Answer()
            case Drain():
                return Answer(yes=request.publisher != self.name or versions.drain(request.seconds))
        raise ShardplanError("the connection has not joined a subscriber.")

    def close(self) -> None:
        self.versions.close()
        self._port.close()
