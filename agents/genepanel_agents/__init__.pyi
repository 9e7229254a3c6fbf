from .encoder import StateEncoder as StateEncoder
from .injection import prior_panels as prior_panels
from .injection import prior_preference as prior_preference
from .injection import try_panels as try_panels
from .replay import PrioritisedReplay as PrioritisedReplay
from .settings import Settings as Settings
from .settings import preset_settings as preset_settings
from .trainer import Trainer as Trainer
