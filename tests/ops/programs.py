"""Random tensor programs, run eagerly, compiled and in PyTorch, which must all agree.

    python -m tests.ops.programs FIRST_SEED COUNT

prints each program on which they do not, at its own sizes or at others that follow.
Programs are Python source over a library `T`.
"""

import copy
import functools
import random
import re
import sys
import traceback
import warnings

import numpy as np
import torch

import treadle as td
from tests.ops.harness import assert_same, dtype_name, run_compiled

SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 17, 33)
DTYPES = ("float64",) * 4 + ("float32",) * 4 + ("int64", "int32", "uint8", "bool")
MOST_ELEMENTS = 100_000

# Templates: {x} {y} {z} are tensors, {d} {e} dimensions of {x}, {c} a number, {k} a flag, {n} a
# small integer and {s} an index into {x}. A step that PyTorch refuses is drawn again.

#: These round, so that two libraries may differ in the last digits of the result.
ROUNDING = (
    *("{x}.tanh()", "{x}.sigmoid()", "{x}.sin()", "{x}.cos()", "{x}.erf()", "{x}.atan()"),
    *("({x} * 0.125).tanh().exp()", "({x} * {x} + 1).log()", "({x} * {x} + 1).rsqrt()"),
    *("{x} / ({y} * {y} + 1)", "({x} * {x} + 1) ** 0.75", "T.logaddexp({x}, {y})"),
    *("{x}.mean({d}, keepdim={k})", "{x}.mean()", "{x}.var({d}, correction=0)"),
    *("({x} / 2).softmax({d})", "({x} / 2).log_softmax({d})", "{x}.logsumexp({d}, {k})"),
    *("{x} * {y}", "{x} ** 2", "{x}.tanh().prod({d})", "{x}.tanh().cumprod({d})"),
    *(
        "{x}.double() @ {y}.double()",
        "{x} @ (+{x}).mT",
        "{x}.float().mT @ {y}.float()",
        "T.addcmul({x}, {y}, {z}, value={c})",
    ),
)
#: On multiples of a small power of two, as the inputs are, these are exact.
EXACT = (
    *("{x} + {y}", "{x} - {y}", "{x} * {c}", "{c} - {x}", "-{x}", "{x}.clone()", "{x} + {n}"),
    *("{x}.sum({d}, keepdim={k})", "{x}.sum()", "{x}.cumsum({d})", "{x}.detach() + {x}"),
    *("{x}.double()", "{x}.float()", "T.cat([{x}, {y}], {d})", "T.stack([{x}, {x}], {d})"),
    *("{x}.flip({d})", "{x}.roll({n}, {d})", "{x}.tril({n})", "{x}.repeat(2, *[1] * {x}.ndim)"),
    *("{x}.clone().reshape(-1)", "T.where({x}, {y}, {z})", "{x}.masked_fill({y}, {n})"),
    *("{x}[[0, -1, 0]]", "{x}.index_select({d}, T.tensor([{n}, 0, {n}], device={x}.device))"),
)
#: These jump or have kinks, where a last digit would matter, so they get only exact operands.
JUMPING = (
    *("{x} > {y}", "{x} == {y}", "{x} <= {c}", "{x}.abs()", "{x}.relu()", "{x}.floor()"),
    *("T.maximum({x}, {y})", "{x}.clamp({c}, {n})", "{x}.amax({d}, {k})", "{x}.min({d}).values"),
    *("{x}.argmax({d})", "{x}.any({d})", "{x}.long()", "{x} % 3", "{x} & {y}", "~{x}"),
    *("{x}.half().float()", "T.where({x} > 0, {y}, {c})", "{x}.gather({d}, {x}.argmin({d}, True))"),
)
VIEWS = (
    *("{x}[{s}]", "{x}[{s}]", "{x}.transpose({d}, {e})", "{x}.unsqueeze({d})", "{x}.squeeze()"),
    *("{x}.movedim({d}, {e})", "{x}.diagonal({n}, {d}, {e})", "{x}.unflatten({d}, (-1, 1))"),
)
#: Views that PyTorch or Treadle does not let one write to.
READ_ONLY_VIEWS = ("{x}.expand(2, *{x}.shape)", "{x}.chunk(2, {d})[-1]", "{x}.unbind({d})[0]")
#: The source is copied, because PyTorch leaves the result of overlapping operands undefined.
WRITES = (
    *("{x}.add_({y}.clone())", "{x}.sub_({y}.clone(), alpha={n})", "{x}.mul_({c})", "{x}.neg_()"),
    *("{x}.copy_({y}.clone())", "{x}.fill_({n})", "{x}[{s}].zero_()", "{x}[{s}] = {y}.clone()"),
    *("{x}[{s}] += {n}", "{x}.masked_fill_({y}.clone(), {n})", "{x}.unsqueeze_({d})"),
)
ROUNDING_WRITES = ("{x}.mul_({y}.clone())", "{x}.tanh_()")
FAMILIES = (ROUNDING, EXACT, JUMPING, VIEWS, READ_ONLY_VIEWS, WRITES, ROUNDING_WRITES)
WEIGHTS = (6, 5, 3, 5, 1, 5, 1)


class Program:
    """Built step by step, with PyTorch as the judge of which steps are valid."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.inputs = self._draw_inputs()
        self.lines = []
        #: For each variable, the one whose memory it is a view of.
        self.owners = {}
        self.inexact, self.read_only = set(), set()
        for name in self.inputs:
            self._try(f"v{len(self.owners)} = {name}.clone()", EXACT, [])
        length = len(self.lines) + self.random.randint(2, 10)
        while len(self.lines) < length:
            self._draw_step()

    def __str__(self):
        inputs = [f"# {name}: {x.dtype}{list(x.shape)}" for name, x in self.inputs.items()]
        return "\n".join(inputs + self.lines)

    def _draw_inputs(self):
        """Arrays that broadcast against each other, of multiples of a quarter."""
        choose = self.random.choice
        shape = [choose(SIZES) for _ in range(choose((0, 1, 2, 2, 2, 3, 3)))]
        if shape and self.random.random() < 0.1:
            shape[self.random.randrange(len(shape))] = choose((0, 0, 130))
        elif len(shape) > 1 and self.random.random() < 0.08:  # large enough for kernels and threads
            shape = [choose((1, 2))] * (len(shape) - 2) + [choose((128, 131, 150)) for _ in "ab"]
        inputs = {}
        for i in range(choose((2, 3))):
            own = [choose((n, n, n, 1)) for n in shape[choose((0, 0, 1)) :]] if i else shape
            dtype = choose(DTYPES if i else DTYPES[:8])
            inputs[f"x{i}"] = self._draw_values(own, dtype)
        return inputs

    def _draw_values(self, shape, dtype):
        values = self.rng.integers(0 if dtype == "uint8" else -8, 9, shape) / 4
        return np.asarray(values > 0 if dtype == "bool" else values, dtype)

    def _draw_step(self):
        choose = self.random.choice
        family = self.random.choices(FAMILIES, WEIGHTS)[0]
        template, names = choose(family), list(self.owners)
        picked = {"x": choose(names + names[-2:] * 2), "y": choose(names), "z": choose(names)}
        operands = [name for key, name in picked.items() if f"{{{key}}}" in template]
        shape = self.scope[picked["x"]].shape
        d, e = (self.random.randrange(-len(shape), len(shape)) if shape else 0 for _ in "de")
        fields = {
            "c": choose((0.5, -1.5, 2.0, 2)),
            "k": choose((True, False)),
            "n": choose((0, 1, 2)),
        }
        line = template.format(**picked, **fields, d=d, e=e, s=self._draw_index(shape))
        if family is JUMPING and any(self.owners[name] in self.inexact for name in operands):
            return
        if family not in (WRITES, ROUNDING_WRITES):
            self._try(f"v{len(names)} = {line}", family, operands)
        elif picked["x"] not in self.read_only and not self._truncates(*operands):
            self._try(line, family, operands)

    def _truncates(self, target, *sources):
        """Whether floats would be stored as integers, which jumps, and may be out of range."""
        floating = [self.scope[name].is_floating_point() for name in (target, *sources)]
        return any(floating) and not floating[0]

    def _draw_index(self, shape):
        def part(size):
            start, stop = sorted(self.random.randint(0, size) for _ in "ab")
            options = [":", "::2", f"{start}:", f"{start}:{stop + 1}", "None, :"]
            return self.random.choice(options + [f"{start - 1}"] * bool(size))

        return ", ".join(map(part, shape[: self.random.randint(1, 3)])) or "..."

    def _try(self, line, family, operands):
        self.lines.append(line)
        self.function = _function_of(self.inputs, self.lines)
        if not (scope := self._valid_scope()):
            self.lines.pop()
            self.function = _function_of(self.inputs, self.lines)
            return
        self.scope = scope
        if family in (WRITES, ROUNDING_WRITES):
            name = operands[0]
        else:
            name = f"v{len(self.owners)}"
            shares = (
                operands
                and scope[name].untyped_storage()._cdata
                == scope[operands[0]].untyped_storage()._cdata
            )
            self.owners[name] = self.owners[operands[0]] if shares else name
            if shares and (family is READ_ONLY_VIEWS or operands[0] in self.read_only):
                self.read_only.add(name)
        rounds = family in (ROUNDING, ROUNDING_WRITES)
        if rounds or any(self.owners[operand] in self.inexact for operand in operands):
            self.inexact.add(self.owners[name])

    def _valid_scope(self):
        """The variables as PyTorch leaves them, or None if it refuses or they grow too large."""
        try:
            scope = self._execute(torch, self._leaves(torch))
            values = [x.double().abs() for x in scope.values()]
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None
        small = all(x.numel() <= MOST_ELEMENTS and (x < 2**10).all() for x in values)
        return scope if small else None

    def _leaves(self, library, device="cpu"):
        tensors = {
            name: library.tensor(array, device=device) for name, array in self.inputs.items()
        }
        return {name: x.requires_grad_(x.is_floating_point()) for name, x in tensors.items()}

    def _execute(self, library, leaves):
        return self.function(library, *leaves.values())

    def results(self, library, leaves, differentiate):
        """All variables, and the gradients of a weighted sum of them."""
        scope = self._execute(library, leaves)
        values = [scope[name] for name in self.owners]
        if not differentiate:
            return values
        loss = sum((x * _weights(library, x)).sum() for x in values if x.requires_grad)
        inputs = [x for x in leaves.values() if x.requires_grad]
        grads = library.autograd.grad(loss, inputs)
        return values + list(grads)

    def _expected(self):
        """PyTorch's results, and whether there are gradients among them."""
        try:
            return self.results(torch, self._leaves(torch), True), True
        except RuntimeError:  # it wrote to something that a gradient needs
            return self.results(torch, self._leaves(torch), False), False

    def check(self, device="cpu"):
        """Raise unless all agree. Returns whether gradients were compared too."""
        expected, differentiate = self._expected()
        coarsest = "float32" if "float32" in map(dtype_name, expected) else None
        leaves = self._leaves(td, device)
        eager = self.results(td, leaves, differentiate)
        assert_same(eager, expected, "the eager run", like=coarsest, summed=True)
        compiled = run_compiled(lambda: self.results(td, leaves, differentiate))
        assert_same(compiled, expected, "the compiled run", like=coarsest, summed=True)
        return differentiate

    def at_other_sizes(self):
        """Itself, and then with sizes that are greater, equal, one, zero and greater again."""
        sizes = sorted({n for x in self.inputs.values() for n in x.shape if n > 1})
        changes = [{n: n + step for n in sizes} for step in (0, 1, 2)]
        if sizes:
            changes += [dict.fromkeys(sizes, sizes[-1] + 1)]
            changes += [{self.random.choice(sizes): n} for n in (1, 0, 2)]
            changes += [{n: n + self.random.randint(3, 9) for n in sizes}]
        for change in changes:
            twin = copy.copy(self)
            twin.inputs = {
                name: self._draw_values([change.get(n, n) for n in x.shape], x.dtype.name)
                for name, x in self.inputs.items()
            }
            if twin._valid_scope():
                yield twin

    def check_across_sizes(self):
        """Raise unless eager and captured runs agree with PyTorch at one size after another.

        What is captured must also have the bits of a program that has met no other size.
        """
        names = list(self.inputs)

        def copies(differentiate, *leaves):
            found = self.results(td, dict(zip(names, leaves, strict=True)), differentiate)
            return [x.detach().clone() for x in found]

        captured = td.capture(copies)
        for twin in self.at_other_sizes():
            expected, differentiate = twin._expected()
            coarsest = "float32" if "float32" in map(dtype_name, expected) else None
            leaves = twin._leaves(td).values()
            where = f"at {[list(x.shape) for x in leaves]}"
            eager, replayed = (run(differentiate, *leaves) for run in (copies, captured))
            assert_same(eager, expected, f"the eager run {where}", like=coarsest, summed=True)
            assert_same(replayed, expected, f"the captured run {where}", like=coarsest, summed=True)
            exact = run_compiled(functools.partial(copies, differentiate, *leaves))
            for i, (x, y) in enumerate(zip(replayed, exact, strict=True)):
                np.testing.assert_array_equal(x.numpy(), y.numpy(), f"the bits of {i} {where}")


def _function_of(names, lines):
    assigned = (line.split()[0] for line in lines if re.match(r"v\d+ = ", line))
    scope, variables = {}, ", ".join(f"{name!r}: {name}" for name in assigned)
    exec(
        "\n    ".join([f"def run(T, {', '.join(names)}):", *lines, f"return {{{variables}}}"]),
        scope,
    )
    return scope["run"]


def _weights(library, x):
    return (library.arange(x.numel(), device=x.device) % 5 - 1.5).reshape(x.shape)


def main(first, count):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    failed = differentiated = 0
    for seed in range(first, first + count):
        program = Program(seed)
        try:
            differentiated += program.check()
            program.check_across_sizes()
        except Exception:
            failed += 1
            print(f"Seed {seed}:\n{program}\n{traceback.format_exc(-2)}", flush=True)
    print(f"{failed} of {count} programs failed; {differentiated} agreed on gradients too.")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
