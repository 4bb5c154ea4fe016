"""Symbolic sizes as Python source, which is far quicker to run than their terms are to walk."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.ir.callers import IR
from treadle.ir.polynomials import Terms

if TYPE_CHECKING:
    from treadle.ir.symbolic import Symbolic, Symbols


class Writer:
    """Writes a Python function that computes sizes, each distinct one once."""

    def __init__(self, symbols: Symbols) -> None:
        self.atoms = symbols.atoms
        self.lines: list[str] = []
        self.functions: dict[str, Any] = {}
        self._names: dict[float, str] = {}
        self._defined: set[int] = set()

    def name(self, size: Any) -> str:
        if not hasattr(size, "terms"):
            return str(int(size))
        if size.token not in self._names:
            text = written(size.terms, self._atom)
            if not text.isidentifier():
                self.lines.append(f"s{len(self.lines)} = {text}")
                text = f"s{len(self.lines) - 1}"
            self._names[size.token] = text
        return self._names[size.token]

    def _atom(self, number: int) -> str:
        atom = self.atoms[number]
        if atom.function and number not in self._defined:
            self._defined.add(number)
            operands = list(map(self.name, atom.operands))
            if atom.function is operator.floordiv:
                self.lines.append(f"n{number} = {' // '.join(operands)}")
            else:
                self.functions[f"f{number}"] = atom.function
                self.lines.append(f"n{number} = f{number}({', '.join(operands)})")
        return f"n{number}"

    def require(self, condition: str) -> None:
        self.lines.append(f"if not {condition}: return False")

    def function(self, parameters: Sequence[Symbolic], result: str) -> Callable[..., Any]:
        head = f"def sizes({', '.join(map(self.name, parameters))}):"
        text = "\n ".join([head, *self.lines, f"return {result}"])
        exec(compile(text, f"{IR}<sizes>", "exec"), self.functions)
        function: Callable[..., Any] = self.functions["sizes"]
        return function


def written(terms: Terms, name: Callable[[int], str]) -> str:
    return "+".join(
        "*".join([str(c)] * (c != 1 or not monomial) + list(map(name, monomial)))
        for monomial, c in sorted(terms.items(), reverse=True)
    )
