"""Running a split across two machines."""

from .agreement import weights_summary
from .client.client import Client
from .client.menu import Menu
from .client.plans import coder_for
from .client.remote import RemoteModel, connect
from .coding import LOSSLESS, Coder, own_codecs, with_discarded, without_discarded
from .division import Division, Named, backward, gradients
from .protocol import Coding
from .server.server import Server
from .traced import TracedWorkload
