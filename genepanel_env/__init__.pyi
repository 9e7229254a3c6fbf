from . import clustering as clustering
from . import data as data
from . import evaluation as evaluation
from . import report as report
from . import selectors as selectors
from .clustering import cluster as cluster
from .data import read as read
from .errors import InputError as InputError
