from ..engine.api import Score as Score
