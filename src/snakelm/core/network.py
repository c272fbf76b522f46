"""A server's port."""

import ipaddress
import socket

from snakelm.core.errors import UserError


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        raise UserError(
            f"cannot use port {port} of {host}: {reason}. Choose another with --port."
        ) from None
    # Connections inherit it. Without it, a response's second packet waits for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
