"""Flags and YAML files from the dataclasses that document the options."""

from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml

from mlip_muon.errors import InputError, located, nearest

TEXTS = ("head", "validation")  # in YAML, `head: 007` is a name, and one file needs no brackets


class _PlainHelp(jsonargparse.DefaultHelpFormatter):
    def _get_help_string(self, action: Any) -> str:
        text = super()._get_help_string(action) if action.default else action.help
        return text or ""  # a flag that is not given is None, which is not its default


class Parser(jsonargparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", _PlainHelp)
        super().__init__(**options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def read(self, words: Sequence[str]) -> Any:
        flags = [flag for flag in self._option_string_actions if "_" not in flag]
        for word in words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in self._option_string_actions:
                raise InputError(f"{flag} is not an option. {nearest(flag, flags)}")
        return self.parse_args(list(words))


def _parser_of(cls: Any) -> Parser:
    """jsonargparse's own: it has each option's dotted name, type, default and description."""
    parser = Parser(prog="mlip-muon train", exit_on_error=False)
    parser.add_class_arguments(cls, as_group=False)
    return parser


def add_options(parser: Parser, cls: Any, without: Collection[str] = ()) -> None:
    """As users type them: `--batch-size 8`, `--no-compile`, `--freeze A B`.

    The values stay text, and None if they are not given, so that they do not hide a file's.
    """
    typed = _parser_of(cls)
    switches = [x.name for x in fields(cls) if x.type in (bool, bool | None)]
    texts = {action.dest: action.help for action in typed._actions}
    for name, default in typed.get_defaults().items():
        how: dict[str, Any] = {"metavar": "X", "nargs": "+" if isinstance(default, list) else None}
        if name in switches:
            how = {"action": jsonargparse.ActionYesNo(no_prefix="no-"), "default": None}
        if name not in without:
            usual = "" if default in (None, [], {}, False) else f" Default: {default}."
            flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            parser.add_argument(*flags, help=f"{texts[name]}{usual}", **how)


def read_file(path: Path, cls: Any) -> dict[str, Any]:
    """The options in a YAML file, by dotted name."""
    parser = _parser_of(cls)
    defaults = parser.get_defaults()
    with located(str(path)):
        try:
            document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
            given = _entries(document, [*defaults.keys()]) if document else {}
        except yaml.YAMLError as error:
            raise InputError(f"this is not valid YAML: {error}") from None
        if empty := [k for k, x in given.items() if x is None and defaults[k] is not None]:
            raise InputError(f"{empty[0]} has no value. Give it one, or remove its line.")
        typed = {k: x for k, x in given.items() if not isinstance(defaults[k], dict)}
        values = parser.parse_object(typed, defaults=False)
    return given | {name: values[name] for name in typed}


def _entries(node: Any, names: list[str], prefix: str = "") -> dict[str, Any]:
    """From YAML's nodes, since a loaded mapping has already dropped a repeated key."""
    if not isinstance(node, yaml.MappingNode):
        raise InputError(
            f"line {node.start_mark.line + 1}: expected `option: value`, one on each line."
        )
    found: dict[str, Any] = {}
    for key, value in node.value:
        name, line = prefix + str(key.value).replace("-", "_"), key.start_mark.line + 1
        if name in names:
            new = {name: yaml.SafeLoader("").construct_document(value)}
            if isinstance(new[name], int) and value.value[:1] == "0" and value.value.isdecimal():
                new[name] = int(value.value)  # not octal
            if name in TEXTS and new[name] is not None and isinstance(value, yaml.ScalarNode):
                new[name] = [value.value] if name == "validation" else value.value
        elif any(known.startswith(f"{name}.") for known in names):
            new = _entries(value, names, f"{name}.") if value.value else {}
        else:
            known = dict.fromkeys([*names, *(n.partition(".")[0] for n in names)])
            raise InputError(f"line {line}: {name} is not an option. {nearest(name, known)}")
        if repeated := new.keys() & found.keys():
            raise InputError(f"line {line}: {min(repeated)} is given twice. Remove one.")
        found |= new
    return found


def build(cls: Any, flags: Any, from_file: dict[str, Any] | None = None) -> Any:
    """The defaults, under the file's values, under the flags."""
    parser = _parser_of(cls)
    values = parser.get_defaults()
    for name, default in [*values.items()]:
        given = flags.get(name)
        if given is None:
            given = (from_file or {}).get(name, default)
        elif isinstance(given, str) and not isinstance(default, dict):  # whose class reads the text
            given = parser.parse_args([f"--{name}={given}"])[name]
        values[name] = given
        if "." in name and flags.get(name) is None and name not in (from_file or {}):
            del values[name]  # a group tells what it was given from its defaults
    groups: dict[str, Any] = {x.name: x.type for x in fields(cls) if is_dataclass(x.type)}
    return cls(**{k: groups[k](**x) if k in groups else x for k, x in values.as_dict().items()})
