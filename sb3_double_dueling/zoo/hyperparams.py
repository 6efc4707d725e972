"""Finding and reading a hyperparameter file."""

import difflib
import importlib
import importlib.util
import os
import re
import runpy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, beside it in a checkout.
SHIPPED = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"


class SettingsLoader(yaml.SafeLoader):
    """The zoo's YAML, except that ``1e-4`` is a number, ``064`` is not octal, and a key stands once."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise yaml.YAMLError(f"'{name}' is given twice, on lines {lines[name]} and {line}")
            lines[name] = line
        return node

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


SettingsLoader.add_constructor("tag:yaml.org,2002:int", SettingsLoader.construct_decimal)
SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def resolve_conf_file(name_or_path: str | os.PathLike[str] | None = None) -> str:
    """Turn the value of ``--conf-file`` into what the zoo can open.

    :param name_or_path: The name of shipped settings (``default``, ``plain``, ...), the path of a YAML or
        Python file, or the name of a Python module. ``None`` means ``default``.
    :return: The file's path, or the module's name.
    """
    name = os.fspath(name_or_path or "default")
    shipped = {path.stem: str(path) for path in sorted(SHIPPED.glob("*.yml"))}
    if name in shipped:
        return shipped[name]
    if os.path.isfile(name) or _is_module(name):
        return name
    raise ValueError(f"There is no hyperparameter file '{name}'. Shipped settings: {', '.join(shipped)}.")


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def read_blocks(conf_file: str) -> dict[str, Any]:
    """Read a whole file or module: its blocks of settings, by name."""
    if conf_file.endswith(".py"):
        blocks = runpy.run_path(conf_file).get("hyperparams")
    elif os.path.isfile(conf_file):
        try:
            with open(conf_file, "rb") as file:
                blocks = yaml.load(file, SettingsLoader)
        except (yaml.YAMLError, ValueError) as error:
            raise ValueError(f"{conf_file} cannot be read as YAML: {error}") from None
    else:
        blocks = getattr(importlib.import_module(conf_file), "hyperparams", None)
    if not isinstance(blocks, dict):
        raise ValueError(f"{conf_file} must map an env id, 'atari' or 'default' to a block of settings.")
    return blocks


def read_block(conf_file: str, env_id: str, is_atari: bool, setting_names: Collection[str]) -> dict[str, Any]:
    """Read the settings for one env: its own block, or else ``atari`` for a game and ``default`` for others.

    :param setting_names: The keys that belong inside a block.
    """
    blocks = read_blocks(conf_file)
    for key in blocks:
        if key in setting_names:
            raise ValueError(f"{conf_file}: '{key}' is outside any block. Indent it under '{env_id}:'.")
    fallback = "atari" if is_atari else "default"
    name = env_id if env_id in blocks else fallback
    if name != env_id:
        # Falling back would silently ignore a block that was meant for this env.
        unknown = {str(key).lower(): key for key in blocks if key not in gym.registry}
        for near in difflib.get_close_matches(env_id.lower(), unknown, n=1, cutoff=0.9):
            raise ValueError(f"{conf_file}: '{unknown[near]}' is not an env id. Did you mean '{env_id}'?")
    if name not in blocks:
        found = ", ".join(map(str, blocks))
        raise ValueError(f"{conf_file} has no block '{env_id}' and no block '{fallback}'. It has: {found}.")
    if not isinstance(blocks[name], dict):
        raise ValueError(f"{conf_file}: '{name}' must hold indented 'key: value' lines, not {blocks[name]!r}.")
    return dict(blocks[name])
