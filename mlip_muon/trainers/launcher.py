"""Run another project's command with some of its names replaced."""

import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import metadata
from typing import Any, NamedTuple
from unittest.mock import patch

NOT_DISTRIBUTED = "--share_optimizer is for several processes. Add --distributed, or leave it out."


class Launcher(NamedTuple):
    command: str
    package: str  # as pip knows it
    version: str  # with which it is tested

    def say(self, message: str) -> None:
        print(f"{self.command}: {message}", file=sys.stderr)

    def refusal(self, message: str) -> SystemExit:
        """Not an `Exception`, which a trainer may swallow before starting afresh."""
        self.say(message)
        return SystemExit(2)

    @contextmanager
    def showing_our_log(self) -> Iterator[None]:
        """For a trainer that does not use `logging`."""
        logger, handler = logging.getLogger("mlip_muon"), logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"{self.command}: %(message)s"))
        level = logger.level
        logger.setLevel(logging.DEBUG if os.environ.get("MLIP_MUON_DEBUG") else logging.INFO)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    @contextmanager
    def replacing(self, replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
        """By dotted name. Each replacement gets the original before its own arguments."""
        try:
            found = metadata.version(self.package)
        except metadata.PackageNotFoundError:
            raise self.refusal(f"install {self.package} in this environment.") from None
        remedy = f"Install {self.package}=={self.version}"
        with ExitStack() as stack:
            for name, replacement in replacements.items():
                try:
                    original = pkgutil.resolve_name(name)
                except (ImportError, AttributeError) as error:
                    raise self.refusal(
                        f"it replaces {name}, which {self.package} {found} does not give "
                        f"({error}). {remedy}."
                    ) from None
                stack.enter_context(patch(name, _as_function(original, replacement)))
            if found != self.version:
                self.say(
                    f"it is tested with {self.package} {self.version}, and this is {found}. "
                    f"{remedy} if the run fails."
                )
            yield


def _as_function(original: Any, replacement: Callable[..., Any]) -> Any:
    """A function, unlike a `partial`, can stand for a method."""
    bound = partial(replacement, original)
    return wraps(original)(lambda *arguments, **keywords: bound(*arguments, **keywords))
