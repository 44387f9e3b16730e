"""Flags and YAML files from the dataclasses that document the options."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser
import jsonargparse
import yaml

from mlip_muon.errors import InputError, located, nearest

TEXTS = ("head", "validation")  # in YAML, `head: 007` is a name, and one file needs no brackets


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def read(self, words: Sequence[str]) -> Any:
        flags = [flag for flag in self._option_string_actions if "_" not in flag]
        for word in words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in self._option_string_actions:
                raise InputError(f"{flag} is not an option. {nearest(flag, flags)}")
        return self.parse_args(list(words))


def _fields(cls: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any, str]]:
    """The dotted name, type, default and description of each option."""
    described = {
        item.arg_name: item.description or ""
        for base in cls.__mro__[:-1]
        for item in docstring_parser.parse(base.__doc__, docstring_parser.Style.GOOGLE).params
    }
    defaults = cls()
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            yield from _fields(field.type, f"{field.name}.")
        else:
            yield (
                prefix + field.name,
                field.type,
                getattr(defaults, field.name),
                described[field.name],
            )


def add_options(parser: Parser, cls: Any, without: Collection[str] = ()) -> None:
    """A flag that is not given stays None, so that it does not hide a file's value."""
    for name, kind, default, text in _fields(cls):
        if name in without:
            continue
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        how: dict[str, Any] = {"type": kind, "metavar": "X"}
        if kind is bool:
            how = {"action": jsonargparse.ActionYesNo(no_prefix="no-"), "default": None}
        elif kind == list[str]:
            how = {"type": str, "nargs": "+", "metavar": "X"}
        elif isinstance(default, dict):  # its class reads the text
            how["type"] = str
        text += "" if default in (None, [], {}, False) else f" Default: {default}."
        parser.add_argument(*flags, help=text, **how)


def read_file(path: Path, cls: Any) -> dict[str, Any]:
    """The options in a YAML file, by dotted name."""
    parser = Parser(prog="mlip-muon train", exit_on_error=False)
    names = []
    for name, kind, default, _ in _fields(cls):
        parser.add_argument(f"--{name}", type=Any if isinstance(default, dict) else kind)
        names.append(name)
    with located(str(path)):
        try:
            document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
            given = _entries(document, names) if document else {}
        except yaml.YAMLError as error:
            raise InputError(f"this is not valid YAML: {error}") from None
        values = parser.parse_object(given, defaults=False)
    return {name: values[name] for name in given}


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
    values = dict(from_file or {})
    for name, _, default, _ in _fields(cls):
        if flags.get(name) is not None:
            values[name] = flags[name]
        elif values.get(name, default) is None and default is not None:
            raise InputError(f"{name} has no value. Give it one, or remove its line.")

    def make(kind: Any, prefix: str) -> Any:
        return kind(
            **{
                f.name: make(f.type, f"{f.name}.")
                if dataclasses.is_dataclass(f.type)
                else values[prefix + f.name]
                for f in dataclasses.fields(kind)
                if dataclasses.is_dataclass(f.type) or prefix + f.name in values
            }
        )

    return make(cls, "")
