from .api import holds_json as holds_json
from .api import import_link as import_link
from .api import import_profile as import_profile
from .api import import_trace as import_trace
from .table import export_table as export_table
