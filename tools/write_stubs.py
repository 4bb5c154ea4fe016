"""Write the stubs that show editors and type checkers what Treadle defines at run time.

They follow from the declarations of the operations. `make format` runs this.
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
import treadle.linalg.toplevel
import treadle.signal.toplevel
from treadle.ops import functions
from treadle.ops.declaration import OPERATIONS, Operation

PACKAGE = Path(__file__).parent.parent / "src" / "treadle"
HEADER = "# Written by tools/write_stubs.py, which `make format` runs.\n# fmt: off\n# ruff: noqa\n"
#: Python's own rules reject what tensors do, as when `==` gives a tensor.
EXEMPTIONS = '# mypy: disable-error-code="misc, override"\n'
_NAME = re.compile(r"[A-Za-z_][\w.]*")


class Source(str):
    """Text that `inspect.Signature` prints as it is."""

    __repr__ = str.__str__


#: The declaration behind each function, method and in-place form.
DECLARED = {id(form): x for x in OPERATIONS for form in (x.function, x.method, x.in_place) if form}


class Writer:
    """Declares the members of `owner`, and collects the imports that they need."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.imports = {"import builtins", "from typing import overload"}

    def member(self, name: str, member: Any) -> Iterator[str]:
        if isinstance(member, property):
            yield from self.property(name, member)
        elif not callable(member):
            yield f"{name}: {self.annotation(type(member))}"
        else:
            declared = DECLARED.get(id(member))
            body = declared.body if declared else member
            overloads = typing.get_overloads(body)
            for variant in overloads or [body]:
                if overloads:
                    yield "@overload"
                yield from _definition(name, self.signature(variant, declared), member)

    def property(self, name: str, member: property) -> Iterator[str]:
        hint = typing.get_type_hints(member.fget).get("return")
        result = self.annotation(hint or type(getattr(treadle.zeros(1, 1), name)))
        yield "@property"
        yield from _definition(name, f"(self) -> {result}", member)
        if member.fset is not None:
            yield f"@{name}.setter"
            yield f"def {name}(self, value: {result}) -> None: ..."

    def signature(self, function: Callable[..., Any], declared: Operation | None) -> str:
        """A lambda has no annotations. It is taken to accept anything and give a tensor."""
        hints = typing.get_type_hints(function)
        others = list(inspect.signature(function).parameters.values())
        is_method = self.owner is treadle.Tensor
        parameters = [inspect.Parameter("self", others.pop(0).kind)] if is_method else []
        added = {"out": Any, "memory_format": treadle.memory_format | None}
        for name, hint in added.items():
            if declared and declared.options.get(name) and not (is_method and name == "out"):
                others.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
                hints[name] = hint
        for other in sorted(others, key=lambda parameter: parameter.kind):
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
            return f"builtins.{name}" if hasattr(self.owner, name) else name
        self.imports.add(f"from {module or _module_of_alias(name)} import {name}")
        return name


def _module_of_alias(name: str) -> str:
    """The text of an alias that a `type` statement made is its bare name."""
    modules = (module for path, module in sys.modules.items() if path.startswith("treadle."))
    found = (vars(module).get(name) for module in modules)
    return next(x.__module__ for x in found if isinstance(x, typing.TypeAliasType))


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
    writer, lines = Writer(treadle.Tensor), []
    for name, member in sorted(vars(treadle.Tensor).items()):
        if _is_attached(name, member):
            lines += writer.member(name, member)
    imports = "\n".join(sorted(writer.imports))
    body = textwrap.indent("\n".join(lines), "    ")
    return f"{HEADER}{EXEMPTIONS}\n{imports}\n\nclass Methods:\n{body}\n"


def functions_stub() -> str:
    writer, lines = Writer(functions), []
    for name in functions.__all__:
        if id(value := getattr(functions, name)) in DECLARED:
            lines += writer.member(name, value)
        else:
            writer.imports.add(f"from {value.__module__} import {name} as {name}")
    imports, body = "\n".join(sorted(writer.imports)), "\n".join(lines)
    return f"{HEADER}{EXEMPTIONS}\n{imports}\n\n{body}\n"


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
