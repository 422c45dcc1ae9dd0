from ..engine.api import Completion as Completion
