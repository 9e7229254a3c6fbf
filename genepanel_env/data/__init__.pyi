from .cells import Cells as Cells
from .checksums import checksum as checksum
from .loading import iter_cells as iter_cells
from .loading import load_cells as load_cells
from .settings import DataSettings as DataSettings
from .sources import Source as Source
from .sources import demo_data as demo_data
