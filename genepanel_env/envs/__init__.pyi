from .core import Episode as Episode
from .core import Game as Game
from .multi_agent import GenePanelParallelEnv as GenePanelParallelEnv
from .multi_agent import env as env
from .multi_agent import parallel_env as parallel_env
from .single_agent import GenePanelEnv as GenePanelEnv
from .vector import GenePanelVectorEnv as GenePanelVectorEnv
