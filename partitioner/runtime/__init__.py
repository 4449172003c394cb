"""Running a split across two machines."""

from .client.client import Client as Client
from .client.remote import RemoteModel as RemoteModel
from .client.remote import connect as connect
from .server.server import Server as Server
from .traced import TracedWorkload as TracedWorkload
