from . import scda as scda
from .scda import ScDA as ScDA
