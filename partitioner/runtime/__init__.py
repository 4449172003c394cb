"""Running a split across two machines."""

from .client.client import Client
from .client.remote import RemoteModel, connect
from .server.server import Server
from .traced import TracedWorkload
