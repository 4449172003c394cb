"""Who may connect: anyone on this machine, or elsewhere only with TLS and a token."""

import ipaddress
import os
from typing import Any

import grpc

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike, read_bytes

TOKEN_VARIABLE = "PARTITIONER_TOKEN"
SHORTEST_TOKEN = 16
_PEM_BYTES = 1_000_000


def split_address(address: str) -> tuple[str, int]:
    """The host, with any brackets, and the port of `HOST:PORT`."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise PartitionerError(f"Cannot read the address {address!r}. Write HOST:PORT.")
    return host, int(port)


def on_loopback_by_default(address: str | int) -> str:
    """`HOST:PORT`, from that or from a port alone, which then is this machine's only."""
    port = str(address).removeprefix(":")
    whole = f"127.0.0.1:{port}" if port.isdecimal() else str(address)
    split_address(whole)
    return whole


def is_loopback(address: str) -> bool:
    """Whether the address cannot lead off this machine."""
    host = split_address(address)[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def find_token(token: str | None) -> str | None:
    """The token given, or else the one in the environment."""
    token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    if token and not (len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        raise PartitionerError(
            f"A token needs at least {SHORTEST_TOKEN} printable ASCII characters."
        )
    return token or None


def server_credentials(
    address: str, token: str | None, certificate: PathLike | None, key: PathLike | None
) -> Any:
    """TLS credentials, or None where plain text is allowed."""
    if not is_loopback(address) and not (token and certificate and key):
        raise PartitionerError(
            f"Other machines could reach {address}, so it needs --tls-cert, --tls-key and a token "
            f"in {TOKEN_VARIABLE}. Or listen on 127.0.0.1, and use an SSH tunnel."
        )
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise PartitionerError("TLS needs both --tls-cert and --tls-key.")
    return grpc.ssl_server_credentials([(_read_pem(key), _read_pem(certificate))])


def client_credentials(address: str, token: str | None, authority: PathLike | None) -> Any:
    """TLS credentials, or None for plain text on loopback. Nothing else leaves in the clear."""
    if is_loopback(address) and not authority:
        return None
    if not token and not is_loopback(address):
        raise PartitionerError(
            f"{address} is another machine, so it needs a token in {TOKEN_VARIABLE}."
        )
    return grpc.ssl_channel_credentials(_read_pem(authority) if authority else None)


def _read_pem(path: PathLike) -> bytes:
    content = read_bytes(path, _PEM_BYTES)
    if b"-----BEGIN" not in content:
        raise PartitionerError(f"{path} is not a PEM file.")
    return content


def credential_header(token: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that carries the token."""
    return (("authorization", f"Bearer {token}"),) if token else ()
