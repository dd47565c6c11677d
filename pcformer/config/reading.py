"""One way to configure: the defaults, then a YAML file or recipe, then overrides."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser

from pcformer.config.schema import Choices, Config
from pcformer.config.training import Stage
from pcformer.config.yaml_file import dump_yaml, read_yaml_mapping
from pcformer.errors import UserError, did_you_mean, require


def expand_home(path: str | Path) -> Path:
    """Expand ~ as a shell does. `Path.expanduser` would raise for a ~name that is not a user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


FORMAT_VERSION = 3
_LR_BEFORE_VERSION_3 = 6e-3
LAYER_PREFIX = "model.layer."
HUB_SETTINGS = "data.hub", "data.subset", "data.revision"

_PACKAGED_RECIPES = Path(__file__).with_name("recipes")
RECIPES = _PACKAGED_RECIPES if _PACKAGED_RECIPES.is_dir() else Path(__file__).parents[2] / "configs"


def load_config(source: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Settings from a recipe's name or a YAML file, then from overrides such as `{"train.steps": 100}`."""
    path = None if source is None else _locate(source)
    stored = read_yaml_mapping(path) if path else {}
    version = stored.pop("format_version", FORMAT_VERSION)
    require(
        isinstance(version, int) and version <= FORMAT_VERSION,
        f"{source} has format_version {version}, but this pcformer reads up to {FORMAT_VERSION}; upgrade pcformer.",
    )
    settings = _migrated(flatten(stored), version)
    if path and path.resolve().parent == RECIPES.resolve():
        return _overridden({}, settings, path.stem, overrides or {})
    return _overridden(settings, {}, None, overrides or {})


def read_as_version(config: Config, version: int) -> Config:
    """What these settings meant in an older format, so that the command that began a run still resumes it."""
    if version == FORMAT_VERSION:
        return config
    if "train.lr" not in chosen_settings(config):
        config = inheriting(config, {"train.lr": _LR_BEFORE_VERSION_3})
    return override(config, _migration(config, version))


def _migration(config: Config, version: int) -> dict[str, Any]:
    before = _unusual_settings(config)
    return {key: value for key, value in _migrated(dict(before), version).items() if (key, value) not in before.items()}


def _migrated(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Settings of an older format, with the same meaning today. They may be partial, or migrated already."""
    if version < 3:
        settings.setdefault("data.reading_version", version)
    if version < 2 and settings.get("model.layers") == 1:
        settings["model.predictive.horizon"] = 1  # A single layer ignored it.
    return settings


def choices(config: Config) -> Choices:
    """Who set what, counting as the user's any value that was changed after reading, as by `dataclasses.replace`."""
    values, read = flatten(config), vars(config)["chosen"]
    if read is None:
        return Choices(frozenset(values))
    unchanged = (flatten(Config()) | {"train.lr": read.default_lr} | read.inherited).items()
    by_user = frozenset(key for key, value in values.items() if key in read.by_user or (key, value) not in unchanged)
    return replace(read, by_user=by_user)


def chosen_settings(config: Config) -> dict[str, Any]:
    """The settings that the user or the recipe has set."""
    chosen = choices(config)
    return _values(config, {*chosen.by_user, *chosen.inherited})


def _unusual_settings(config: Config) -> dict[str, Any]:
    usual = flatten(Config()).items()
    return {key: value for key, value in flatten(config).items() if (key, value) not in usual}


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A validated copy with some settings changed. Keys may be dotted or nested."""
    chosen = choices(config)
    return _overridden(_values(config, chosen.by_user), chosen.inherited, chosen.recipe, overrides)


def inheriting(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy with other values in place of the recipe's or the defaults. What the user has set stays."""
    chosen = choices(config)
    return _build(_values(config, chosen.by_user), chosen.inherited | dict(values), chosen.recipe)


def _values(config: Config, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if key in keys}


def _overridden(
    by_user: dict[str, Any], inherited: dict[str, Any], recipe: str | None, overrides: Mapping[str, Any]
) -> Config:
    """`train.steps` replaces an earlier `train.epochs`, and the user's training data replaces the recipe's hub set."""
    overrides = flatten(overrides)
    if "train.steps" in overrides and (inherited | by_user | overrides).get("train.epochs") not in (None, "null"):
        require("train.epochs" not in overrides, "Give either train.steps or train.epochs, not both.")
        overrides["train.epochs"] = None
    by_user = by_user | overrides
    if by_user.get("data.train") and "data.hub" not in by_user:
        inherited = inherited | {key: None for key in HUB_SETTINGS if key in inherited}
    return _build(by_user, inherited, recipe)


def dump_config(config: Config, version: int = FORMAT_VERSION) -> str:
    return dump_yaml({"format_version": version} | asdict(config))


def flatten(settings: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in (asdict(settings) if isinstance(settings, Config) else settings).items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat[str(key)] = value
    return flat


def setting_text(value: Any) -> str:
    """A setting exactly as it could be typed, never rounded."""
    return value if isinstance(value, str) else json.dumps(value)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def _locate(source: str | Path) -> Path:
    path = expand_home(source)
    if str(source) in recipe_names() and not path.is_file():
        return RECIPES / f"{source}.yaml"
    recipes = ", ".join(recipe_names())
    require(source and path.exists(), f"'{source}' is neither a file nor a recipe. The recipes are {recipes}.")
    return path


@cache
def _parser(section: type = Config, prefix: str | None = None) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(section, prefix, skip={"chosen"} if section is Config else None)
    return parser


def _build(by_user: dict[str, Any], inherited: dict[str, Any], recipe: str | None) -> Config:
    config = _validated(inherited | by_user)
    if "train.lr" not in inherited | by_user:
        config.train.lr = config.default_lr()
    # Inherited values are kept as typed, so that `choices` finds them equal to the settings.
    typed = {key: value for key, value in flatten(config).items() if key in inherited and key not in by_user}
    return replace(config, chosen=Choices(frozenset(by_user), inherited | typed, recipe, config.default_lr()))


def _validated(settings: dict[str, Any]) -> Config:
    values = flatten(Config())
    sections = {key.rpartition(".")[0] for key in values}
    values["model.layer"] = {}  # Typed later, by the layer that declares them.
    for key, value in settings.items():
        if key.startswith(LAYER_PREFIX):
            values["model.layer"][key.removeprefix(LAYER_PREFIX)] = value
        elif key == "model.layer":
            raise UserError("model.layer is a section. Did you mean model.layers, or --layer?")
        elif key in sections:
            first = next(other for other in values if other.startswith(f"{key}."))
            require(value is None, f"{key} is a section; name one of its settings, such as {first}.")
        elif key not in values:
            raise UserError(f"Unknown setting {key}.{nearest_setting(key, list(values))}")
        elif value != values[key] or type(value) is not type(values[key]):
            values[key] = _typed(key, value, values[key])
    values["curriculum.stages"] = [Stage(**stage) for stage in values["curriculum.stages"]]
    return _construct(Config(), values, prefix="")


def typed_layer_settings(declared: type, given: Mapping[str, Any]) -> Any:
    """A layer's dataclass of settings, from the values under `model.layer`, which may still be text."""
    require(is_dataclass(declared), f"Put @dataclass above {declared.__qualname__}.")
    kinds, values = get_type_hints(declared), {}
    for name, value in given.items():
        key = LAYER_PREFIX + name
        known = f"The layer declares {', '.join(kinds)}." if kinds else "Name the layer that declares it, with --layer."
        require(name in kinds, f"Unknown setting {key}. {known}")
        try:
            values[name] = _parser(declared, "model.layer").parse_object({key: value}, defaults=False)[key]
        except ArgumentError:
            raise UserError(f"{key} cannot be {value!r:.200}; it takes {_values_in_words(kinds[name])}.") from None
    return declared(**values)


def _typed(key: str, value: Any, default: Any) -> Any:
    """The value, converted to the type that the setting is annotated with."""
    if isinstance(value, Path) or (key == "train.max_time" and value is not None):
        value = str(value)
    if isinstance(value, list):
        value = [asdict(item) if isinstance(item, Stage) else item for item in value]
    require(value is not None or default is None or key == "train.eval_tokens", f"{key} needs a value.")
    # An unset shell variable would otherwise pass for null, and train on the built-in corpus.
    require(value != "", f"{key} is empty; give it a value, or leave it out.")
    try:
        parsed = _parser().parse_object({key: value}, defaults=False)
    except ArgumentError:
        # A flag with nothing after it stands for true.
        problem = "needs a value" if value is True else f"cannot be {value!r:.200}"
        raise UserError(f"{key} {problem}; it takes {values_of(key)}.") from None
    # The parser reads text as YAML, in which "#1.txt" is a comment, and so null.
    meant = parsed[key] is not None or value is None or value.lower() == "null"
    require(meant, f"{key} cannot be {value!r}; write null for no value, or ./{value} for a path.")
    return [dict(item.items()) for item in parsed[key]] if key == "curriculum.stages" else parsed[key]


def _construct(defaults: Any, values: dict[str, Any], prefix: str) -> Any:
    """Build a section and those below it, so that each runs its own checks."""
    arguments = {}
    for field in fields(defaults):
        default, key = getattr(defaults, field.name), prefix + field.name
        arguments[field.name] = _construct(default, values, f"{key}.") if is_dataclass(default) else values[key]
    return type(defaults)(**arguments)


_NAMES_IN_OTHER_TOOLS = {
    "batch_size": "train.batch_tokens",
    "device": "train.accelerator",
    "max_epochs": "train.epochs",
    "max_steps": "train.steps",
    "learning_rate": "train.lr",
}
_VALUES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
    list[float]: "a list such as [0.5,0.9]",
    list[str]: "a list such as [a,b]",
    list[Stage]: "a list of stages such as [{share: 1, teacher_forcing: 0.9, beta: 0.2}]",
}


def nearest_setting(key: str, known: list[str]) -> str:
    """A sentence that names the setting that was probably meant. Its section is often left out, or wrong."""
    name = key.rpartition(".")[2]
    if name in _NAMES_IN_OTHER_TOOLS:
        return f" Did you mean {_NAMES_IN_OTHER_TOOLS[name]}?"
    names = {other: other.rpartition(".")[2] for other in known}
    close = get_close_matches(name, names.values(), n=1, cutoff=0.75)
    if alike := [other for other in known if names[other] in close]:
        return f" Did you mean {get_close_matches(key, alike, n=1, cutoff=0)[0]}?"
    return did_you_mean(key, known) or " `pcformer fit --help` lists them all."


def values_of(key: str) -> str:
    """What a setting takes, in words."""
    annotation: Any = Config
    for name in key.split("."):
        annotation = get_type_hints(annotation)[name]
    return _values_in_words(annotation)


def _values_in_words(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return f"one of {', '.join(map(str, get_args(annotation)))}"
    if get_origin(annotation) in (Union, UnionType):
        return " or ".join(map(_values_in_words, get_args(annotation)))
    return _VALUES.get(annotation, str(annotation))
