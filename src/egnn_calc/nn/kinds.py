"""The energy models, by the names that files and options use."""

from ..errors import InputError, suggestion
from .classic import ClassicModel
from .model import Model

KINDS = {model.kind: model for model in (Model, ClassicModel)}


def model_class(kind: str) -> type[Model]:
    if kind not in KINDS:
        raise InputError(f"There is no model {kind!r}. {suggestion(str(kind), KINDS)}")
    return KINDS[kind]
