"""The models that distrec knows by name: built in, registered at run time, or declared as entry points.

Config validation imports this module, so neither it nor a task's `model_specs` may import PyTorch.
"""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from distrec.core.errors import InputError

if TYPE_CHECKING:
    from distrec.config.run import Config

ENTRY_POINT_GROUP = "distrec.models"
# Each of these modules defines `MODEL_SPECS`.
_BUILTIN_MODULES = ("distrec.tasks.next_item.model_specs", "distrec.tasks.rating.model_specs")
# A name is used in paths and in `compare`'s `MODEL:ablation` syntax.
_MODEL_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")

# Config values by dotted key, such as `{"network.width": 64}`.
Settings = dict[str, Any]


@dataclass(frozen=True)
class TaskSpec:
    """The part of a task that is available without importing its implementation.

    Attributes:
        name: The task's name in messages.
        implementation: The `module:attribute` path of the class that implements `Task`.
        check_config: Raises `ValueError` for a config that the task cannot run.
        defaults: Settings that apply to all of the task's models.
        search_space: The default `KEY=RANGE` arguments of `distrec tune`.
        inspector: The path of a class that gives `distrec inspect` the task's view of a log.
    """

    name: str
    implementation: str
    check_config: Callable[[Config], None]
    defaults: Settings = field(default_factory=dict)
    search_space: tuple[str, ...] = ()
    inspector: str = ""


@dataclass(frozen=True)
class ModelSpec:
    """A model that every command accepts by name.

    Attributes:
        name: The name on the command line and in a saved model's manifest.
        task: The task that trains and loads the model.
        factory: Builds a next-item model from a `ModelConfig`: a callable, or its `module:attribute` path, which is
            imported on first use. A rating model is defined by its `defaults` and has no factory.
        defaults: Settings that override the defaults of the config and of the task.
        paper_preset: Settings that `preset=paper` applies over `defaults`.
        ablations: Named changes of settings for `distrec compare`.
        search_space: The default `KEY=RANGE` arguments of `distrec tune`. Empty selects the task's.
    """

    name: str
    task: TaskSpec
    factory: Callable[..., Any] | str | None = None
    defaults: Settings = field(default_factory=dict)
    paper_preset: Settings = field(default_factory=dict)
    ablations: Mapping[str, Settings] = field(default_factory=dict)
    search_space: tuple[str, ...] = ()

    def create_model(self, model_config: Any) -> Any:
        """Call `factory` with `model_config`."""
        if self.factory is None:
            raise InputError(f"the ModelSpec of '{self.name}' has no factory, which a {self.task.name} model requires")
        factory = pkgutil.resolve_name(self.factory) if isinstance(self.factory, str) else self.factory
        return factory(model_config)


class UnknownModelError(InputError):
    """No model has the requested name."""


_registered_specs: dict[str, ModelSpec] = {}


def register_model(spec: ModelSpec) -> ModelSpec:
    """Make a model available by name in this process and in the Ray workers of its runs, and return `spec`.

    Registering a name again replaces its spec. For other processes, such as `distrec serve`, declare the spec as an
    entry point of the group `distrec.models`.

    Raises:
        InputError: If `spec.name` is invalid or belongs to a built-in model.
    """
    if not _MODEL_NAME.fullmatch(spec.name):
        raise InputError(f"invalid model name {spec.name!r}: expected letters, digits, '_', '.' and '-'")
    if spec.name in _load_builtin_specs():
        raise InputError(f"cannot register '{spec.name}': a built-in model has that name")
    _registered_specs[spec.name] = spec
    return spec


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec called `name`. An entry point is imported only when its own name is requested.

    Raises:
        UnknownModelError: If no built-in model, registered model or entry point has that name.
    """
    return _load_builtin_specs().get(name) or _registered_specs.get(name) or _load_entry_point(name)


def find_registered_spec(name: str) -> ModelSpec | None:
    """Return the spec that this process has registered as `name`, or None for a built-in model."""
    return _registered_specs.get(name)


def list_model_names(task: TaskSpec | None = None) -> list[str]:
    """Return the names of all models, or of those of `task`, with the built-in models first."""
    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    names = dict.fromkeys([*_load_builtin_specs(), *_registered_specs, *sorted(entry_points.names)])
    return [name for name in names if task is None or get_model_spec(name).task.name == task.name]


@cache
def _load_builtin_specs() -> dict[str, ModelSpec]:
    return {spec.name: spec for module in _BUILTIN_MODULES for spec in import_module(module).MODEL_SPECS}


def _load_entry_point(name: str) -> ModelSpec:
    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP, name=name)
    if not entry_points:
        raise UnknownModelError(f"unknown model '{name}'; upgrade distrec, or install the package that provides it")
    if len(entry_points) > 1:
        targets = ", ".join(sorted(entry_point.value for entry_point in entry_points))
        raise InputError(f"several packages declare the model '{name}' ({targets}); uninstall all but one")
    entry_point = entry_points[name]
    location = f"the entry point '{name} = {entry_point.value}'"
    try:
        spec = entry_point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{location} cannot be loaded: {error}") from error
    if not isinstance(spec, ModelSpec) or spec.name != name:
        raise InputError(f"{location} must refer to a ModelSpec named '{name}'")
    return register_model(spec)
