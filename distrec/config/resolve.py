"""Build a config from defaults, a preset, a file and overrides, in increasing order of precedence."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from distrec.config.base import ConfigSection
from distrec.config.run import Config
from distrec.core import storage
from distrec.core.errors import InputError
from distrec.tasks.model_registry import ModelSpec, Settings, UnknownModelError, get_model_spec, list_model_names


def resolve_config(
    model: str, file: str | os.PathLike[str] | Mapping[str, Any] | None = None, *overrides: Mapping[str, Any]
) -> Config:
    """Return the validated config of `model`. Keys may be dotted or nested.

    Args:
        model: The name of the model, whose spec supplies the defaults and the preset.
        file: The URI of a YAML file, or a mapping of settings.
        *overrides: Mappings of settings. Each overrides `file` and the mappings before it.

    Raises:
        InputError: If a key is unknown or a value is invalid.
    """
    spec = resolve_model_spec(model)
    if isinstance(file, Mapping):
        return resolve_config(model, None, file, *overrides)
    from_file = read_config_file(file) if file else {}
    override_settings = _check_keys({key: value for layer in overrides for key, value in flatten_settings(layer)}, "")
    explicit_settings = from_file | override_settings | {"model": model}
    preset = spec.paper_preset if explicit_settings.get("preset") == "paper" else {}
    try:
        return Config.model_validate(_nest_settings(spec.task.defaults | spec.defaults | preset | explicit_settings))
    except ValidationError as error:
        first_error = error.errors()[0]
        path = ".".join(map(str, first_error["loc"])) + "."
        key = next((key for key in explicit_settings if path.startswith(key + ".")), None)
        cause = first_error["msg"].removeprefix("Value error, ")
        if key is None:
            raise InputError(cause) from None
        location = "" if key in override_settings else f"{file}: "
        if dict(iter_fields())[key].annotation == Config.model_fields["exclude_seen"].annotation:
            cause = "Input should be auto, true or false"
        raise InputError(f"{location}{key}={explicit_settings[key]}: {cause}") from None


def resolve_model_spec(name: str) -> ModelSpec:
    """Return the spec for a `name` that the user typed. The error for an unknown name lists the valid ones."""
    try:
        return get_model_spec(name)
    except UnknownModelError:
        names = list_model_names()
        suggestion = _suggest_name(name, names)
        raise InputError(f"unknown model '{name}'.{suggestion} The models are {', '.join(names)}.") from None


def parse_assignments(texts: Iterable[str]) -> Settings:
    """Parse `KEY=VALUE` arguments. Values remain strings, which the config's field types convert."""
    settings: Settings = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--set {text}: expected KEY=VALUE")
        value = value.strip()
        is_list = value.startswith("[") and value.endswith("]")
        settings[key.strip()] = _parse_yaml(value, f"--set {key}") if is_list else value
    return settings


def read_config_file(uri: str | os.PathLike[str]) -> Settings:
    uri = storage.resolve_uri(uri)
    if not storage.exists(uri):
        raise InputError(f"{uri}: no such config file")
    content = _parse_yaml(storage.read_bytes(uri), uri) or {}
    if not isinstance(content, dict):
        raise InputError(f"{uri}: expected `key: value` lines")
    return _check_keys(dict(flatten_settings(content)), f"{uri}: ")


def dump_config(config: Config) -> bytes:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True).encode()


def iter_fields(section: type[ConfigSection] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting in `section`."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, ConfigSection):
            yield from iter_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


class _StrictYamlLoader(yaml.SafeLoader):
    """Rejects a duplicate key, of which PyYAML would silently keep the last.

    Scalars remain strings, as with `--set`. YAML's implicit typing would parse `010` as 8 and `no` as false.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _kind in ("bool", "int", "float", "timestamp"):
    _StrictYamlLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def _parse_yaml(text: bytes | str, name: str) -> Any:
    try:
        return yaml.load(text, _StrictYamlLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". Put such a value in quotes" if "character '%'" in str(error.problem) else ""
        raise InputError(f"{name}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not UTF-8 text: {str(error).splitlines()[0]}") from None


def _check_keys(settings: Settings, location: str) -> Settings:
    keys = dict(iter_fields())
    sections = {key.partition(".")[0] for key in keys if "." in key}
    settings = {key: value for key, value in settings.items() if value is not None or key not in sections}
    for key in settings:
        if key not in keys:
            raise InputError(f"{location}unknown setting '{key}'.{_suggest_name(key, keys)}")
    return {key: _normalize_literal(value, keys[key].annotation) for key, value in settings.items()}


def _normalize_literal(value: Any, annotation: Any) -> Any:
    """Lowercase `value` if it matches one of the literals of `annotation`, ignoring case."""
    literals = [literal for option in get_args(annotation) for literal in get_args(option) or [option]]
    return value.lower() if isinstance(value, str) and value.lower() in literals else value


def _suggest_name(name: str, names: Iterable[str]) -> str:
    spellings = {known.rpartition(".")[2]: known for known in names} | {known: known for known in names}
    matches = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.4)
    return f" Did you mean '{spellings[matches[0]]}'?" if matches else ""


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", os.fspath(value) if isinstance(value, os.PathLike) else value


def _nest_settings(settings: Settings) -> Settings:
    nested: Settings = {}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if dot:
            nested.setdefault(section, {})[name] = value
        else:
            nested[key] = value
    return nested
