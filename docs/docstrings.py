"""Gives the API reference the docstrings of the C++ extension, which its stub file lacks."""

import contextlib
import inspect
import pkgutil
from typing import Any

import griffe


class ExtensionDocstrings(griffe.Extension):
    """Reads each docstring of ``thinwire._core`` from the built extension."""

    def on_instance(self, *, obj: griffe.Object, agent: Any, **_: Any) -> None:
        """Called by Griffe for each object that it finds in the source."""
        if not obj.path.startswith("thinwire._core.") or obj.name.startswith("_"):
            return
        with contextlib.suppress(AttributeError):  # The stub also has aliases for types.
            text = inspect.getdoc(pkgutil.resolve_name(obj.path)) or ""
            if obj.is_function:  # nanobind puts the signature first.
                text = text.partition("\n\n")[2]
            obj.docstring = griffe.Docstring(
                text, parent=obj, parser="google", parser_options=agent.docstring_options
            )
