"""Plans checked by running them."""

from .api import verify
from .replay import verify_trace
