"""Keeps a forked child, such as a DataLoader's worker, from holding the control port open."""

import os
import socket
import weakref

_SOCKETS: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def not_inherited(own: socket.socket) -> socket.socket:
    _SOCKETS.add(own)
    return own


def _close_all() -> None:
    for own in list(_SOCKETS):
        own.close()


os.register_at_fork(after_in_child=_close_all)
