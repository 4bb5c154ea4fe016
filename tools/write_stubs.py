"""Write the stubs that show editors and type checkers what Treadle defines at run time.

They follow from the signatures and docstrings of the operations. `make format` runs this.
"""

from __future__ import annotations

import builtins
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import treadle
import treadle.static  # which attaches `Tensor.name`
from treadle.ops import functions

PACKAGE = Path(__file__).parent.parent / "src" / "treadle"
HEADER = "# Written by tools/write_stubs.py, which `make format` runs.\n# fmt: off\n# ruff: noqa\n"
#: Python's own rules reject what tensors do, as when `==` gives a tensor.
EXEMPTIONS = '# mypy: disable-error-code="misc, override"\n'
_NAME = re.compile(r"[A-Za-z_][\w.]*")


class Source(str):
    """Text that `inspect.Signature` prints as it is."""

    __repr__ = str.__str__


class MethodWriter:
    """Declares members of `Tensor`, and collects the imports that they need."""

    def __init__(self) -> None:
        self.imports = {"import builtins", "from typing import overload"}

    def member(self, name: str, member: Any) -> Iterator[str]:
        if isinstance(member, property):
            yield from self.property(name, member)
        elif not callable(member):
            yield f"{name}: {self.annotation(type(member))}"
        elif overloads := typing.get_overloads(member):
            for variant in overloads:
                yield "@overload"
                yield from _definition(name, self.signature(variant), member)
        else:
            yield from _definition(name, self.signature(_with_signature(name, member)), member)

    def property(self, name: str, member: property) -> Iterator[str]:
        hint = typing.get_type_hints(member.fget).get("return")
        result = self.annotation(hint or type(getattr(treadle.zeros(1, 1), name)))
        yield "@property"
        yield from _definition(name, f"(self) -> {result}", member)
        if member.fset is not None:
            yield f"@{name}.setter"
            yield f"def {name}(self, value: {result}) -> None: ..."

    def signature(self, function: Callable[..., Any]) -> str:
        """A lambda has no annotations. It is taken to accept anything and give a tensor."""
        hints = typing.get_type_hints(function)
        first, *others = inspect.signature(function).parameters.values()
        parameters = [inspect.Parameter("self", first.kind)]
        for other in others:
            annotation = self.annotation(hints.get(other.name, Any))
            parameters.append(other.replace(annotation=annotation, default=_default(other)))
        result = self.annotation(hints.get("return", treadle.Tensor))
        return str(inspect.Signature(parameters, return_annotation=result))

    def annotation(self, hint: Any) -> Source:
        is_class = isinstance(hint, type) and not typing.get_args(hint)
        text = f"{hint.__module__}.{hint.__qualname__}" if is_class else repr(hint)
        return Source(_NAME.sub(lambda match: self.reference(match[0]), text))

    def reference(self, dotted: str) -> str:
        module, _, name = dotted.rpartition(".")
        if name == "NoneType":
            return "None"
        if hasattr(builtins, name) and module in ("", "builtins"):
            # Within the class, `float` is a method.
            return f"builtins.{name}" if hasattr(treadle.Tensor, name) else name
        self.imports.add(f"from {module or _module_of_alias(name)} import {name}")
        return name


def _module_of_alias(name: str) -> str:
    """The text of an alias that a `type` statement made is its bare name."""
    modules = (module for path, module in sys.modules.items() if path.startswith("treadle."))
    found = (vars(module).get(name) for module in modules)
    return next(x.__module__ for x in found if isinstance(x, typing.TypeAliasType))


def _with_signature(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A derived `add_` takes whatever `add` does."""
    if name.endswith("_") and "kwargs" in inspect.signature(function).parameters:
        return getattr(treadle.Tensor, name[:-1], function)
    return function


def _default(parameter: inspect.Parameter) -> Any:
    default = parameter.default
    is_literal = isinstance(default, int | float | str | None)
    return default if is_literal or default is parameter.empty else Source("...")


def _definition(name: str, signature: str, documented: Any) -> Iterator[str]:
    if documented.__doc__:
        docstring = inspect.cleandoc(documented.__doc__).replace("\\", "\\\\")
        yield f"def {name}{signature}:"
        yield textwrap.indent(f'"""{docstring}"""', "    ")
    else:
        yield f"def {name}{signature}: ..."


def _is_attached(name: str, member: Any) -> bool:
    """Whether a member of `Tensor` is for users, and is defined outside of the class."""
    if name.startswith("__"):
        is_public = inspect.isfunction(member)
    else:
        is_public = not name.startswith("_") and name not in treadle.Tensor.__slots__
    definition = getattr(member, "fget", member)
    return is_public and getattr(definition, "__qualname__", "") != f"Tensor.{name}"


def methods_stub() -> str:
    writer, lines = MethodWriter(), []
    for name, member in sorted(vars(treadle.Tensor).items()):
        if _is_attached(name, member):
            lines += writer.member(name, member)
    imports = "\n".join(sorted(writer.imports))
    body = textwrap.indent("\n".join(lines), "    ")
    return f"{HEADER}{EXEMPTIONS}\n{imports}\n\nclass Methods:\n{body}\n"


def functions_stub() -> str:
    lines = [
        f"from {function.__module__} import {name} as {name}\n"
        for name, function in vars(functions).items()
        if not name.startswith("_")
    ]
    return f"{HEADER}\n{''.join(sorted(lines))}"


def main() -> None:
    stubs = {"core/methods.pyi": methods_stub(), "ops/functions.pyi": functions_stub()}
    for name, text in stubs.items():
        path = PACKAGE / name
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date. Run: make format")


if __name__ == "__main__":
    main()
