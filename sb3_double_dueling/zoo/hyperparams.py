"""Finding and reading a hyperparameter file."""

import difflib
import importlib
import importlib.util
import os
import re
import runpy
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml

from sb3_double_dueling.common.counts import refuse_ambiguous_count

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, beside it in a checkout.
SHIPPED = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"
MAX_FILE_BYTES = 200_000
# Characters of a value with its aliases written out, which nested ones multiply.
MAX_EXPANDED = 1_000_000


class SettingsLoader(yaml.SafeLoader):
    """The zoo's YAML, but ``1e-4`` is a number, ``None`` is null, ``064`` is not octal, and a key stands once."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        line = self.peek_event().start_mark.line + 1
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        assert node is not None
        if is_alias and node not in self._sizes:
            raise yaml.YAMLError(f"the alias on line {line} is inside the value that it names")
        if isinstance(node, yaml.ScalarNode):
            self._sizes[node] = 1 + len(node.value)
        elif not is_alias:
            parts = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            self._sizes[node] = 1 + sum(self._sizes[part] for part in parts)
        if self._sizes[node] > MAX_EXPANDED:
            raise yaml.YAMLError(
                f"the aliases from line {line} on expand past the limit of {MAX_EXPANDED:,} characters"
            )
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = key.value, key.start_mark.line + 1
            if not isinstance(name, str):
                raise yaml.YAMLError(f"the key on line {line} is not a name")
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                refuse_ambiguous_count(name, item.value)
            if name in lines and name != "<<":
                raise yaml.YAMLError(f"'{name}' is given twice, on lines {lines[name]} and {line}")
            lines[name] = line
        return node

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


SettingsLoader.add_constructor("tag:yaml.org,2002:int", SettingsLoader.construct_decimal)
SettingsLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])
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
        if os.path.getsize(conf_file) > MAX_FILE_BYTES:
            raise ValueError(f"{conf_file} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        try:
            with open(conf_file, "rb") as file:
                blocks = yaml.load(file, SettingsLoader)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise ValueError(f"{conf_file} cannot be read as YAML: {error}") from None
    else:
        blocks = getattr(importlib.import_module(conf_file), "hyperparams", None)
    if not isinstance(blocks, dict):
        raise ValueError(f"{conf_file} must map an env id, 'atari' or 'default' to a block of settings.")
    return blocks


def _bare_name(env_id: str) -> str:
    """An id without its namespace, version, case and punctuation: ``pong`` for every id of Pong."""
    name = re.sub(r"^.*[/:]|^ale[-_]|noframeskip|deterministic|[-_ ]?v\d+$", "", env_id.strip().lower())
    return re.sub(r"[\W_]", "", name)


def read_block(conf_file: str, env_id: str, is_atari: bool, setting_names: Collection[str]) -> dict[str, Any]:
    """Read the settings for one env: its own block, or else ``atari``, ``minatar`` or ``default``.

    :param setting_names: The keys that belong inside a block.
    """
    blocks = read_blocks(conf_file)
    for key in blocks:
        if key in setting_names:
            raise ValueError(f"{conf_file}: '{key}' is outside any block. Indent it under '{env_id}:'.")
    fallback = "atari" if is_atari else "default"
    if env_id.startswith("MinAtar/") and "minatar" in blocks:
        fallback = "minatar"
    name = env_id if env_id in blocks else fallback
    if name != env_id:
        # Falling back would silently ignore a block that was meant for this env.
        unknown = {_bare_name(str(key)): key for key in blocks if key not in gym.registry and key != fallback}
        for near in difflib.get_close_matches(_bare_name(env_id), unknown, n=1, cutoff=0.85):
            raise ValueError(f"{conf_file}: '{unknown[near]}' is not an env id. Did you mean '{env_id}'?")
    if name not in blocks:
        found = ", ".join(map(str, blocks))
        raise ValueError(f"{conf_file} has no block '{env_id}' and no block '{fallback}'. It has: {found}.")
    if not isinstance(blocks[name], dict):
        raise ValueError(f"{conf_file}: '{name}' must hold indented 'key: value' lines, not {blocks[name]!r}.")
    return dict(blocks[name])
