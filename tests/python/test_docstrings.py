"""Every public function documents its arguments and its result, in Google style."""

import inspect
import re

import pytest

from test_surface import HANDLES, public_modules


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("thinwire")


def documented_by(path, thing):
    """Yields (path, docstring, function). The function is None if there is no signature."""
    if not inspect.isclass(thing):
        yield path, inspect.getdoc(thing), thing if inspect.isfunction(thing) else None
        return
    # A constructor's arguments are documented in the docstring of its class.
    constructor = thing.__init__
    is_ours_to_call = inspect.isfunction(constructor) and thing.__name__ not in HANDLES
    yield path, thing.__doc__, constructor if is_ours_to_call and is_ours(constructor) else None
    for base in filter(is_ours, thing.__mro__):
        for name in vars(base):
            member = getattr(thing, name, None)
            if name.startswith("_") or inspect.isclass(member):
                continue
            if isinstance(member, property):
                yield f"{path}.{name}", inspect.getdoc(member), None
            elif callable(member) and is_ours(member):
                function = inspect.unwrap(member)
                is_python = inspect.isfunction(function) or inspect.ismethod(function)
                yield f"{path}.{name}", member.__doc__, function if is_python else None


def public_api():
    return {
        path: (docstring, function)
        for module in public_modules()
        for name in getattr(module, "__all__", ())
        if callable(thing := getattr(module, name)) and is_ours(thing)
        for path, docstring, function in documented_by(f"{module.__name__}.{name}", thing)
    }


def omissions(docstring, function):
    if not docstring:
        return ["a docstring"]
    if function is None:
        return []
    signature = inspect.signature(function)
    described = re.findall(r"^\s+\*{0,2}(\w+):", docstring.partition("Args:\n")[2], re.MULTILINE)
    described += re.findall(r"^\s+(\w+):", docstring.partition("Attributes:\n")[2], re.MULTILINE)
    missing = [name for name in signature.parameters if name not in ("self", *described)]
    has_result = signature.return_annotation not in (None, "None", signature.empty)
    if has_result and not re.search(r"(Returns|Yields):\n", docstring):
        missing.append("Returns")
    return missing


def test_the_public_api_is_documented():
    api = public_api()
    assert "thinwire.Group.all_reduce" in api
    lacking = [f"{path}: {missing}" for path, it in api.items() if (missing := omissions(*it))]
    if lacking:
        pytest.fail("\n".join(["These docstrings lack:", *lacking]), pytrace=False)


def test_an_omission_is_noticed():
    def scale(x, factor) -> float:  # noqa: D417  The omission is deliberate.
        """Scales a value.

        Args:
            x: The value.
        """

    assert omissions(scale.__doc__, scale) == ["factor", "Returns"]
