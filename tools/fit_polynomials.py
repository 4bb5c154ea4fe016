"""Derive the polynomials of the CPU's vector functions, and write their module.

    python tools/fit_polynomials.py

Each is the minimax polynomial of the least degree that keeps the relative error of its function
under a quarter of a unit in the last place.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import mp

MODULE = Path(__file__).parents[1] / "src/treadle/backends/cpu/coefficients.py"
DIGITS = {"float32": 24, "float64": 53}
GRID_POINTS = 800

mp.dps = 60


class Fit(NamedTuple):
    """`P(t)` is to approximate `target(t)`; times `weight(t)` its error is the function's."""

    formula: str
    low: float
    high: float
    target: Callable
    weight: Callable
    extra_digits: int = 0


def odd(formula, function, limit):
    """`function(x) = x + x^3 P(x^2)` up to `limit`."""
    return Fit(
        formula,
        0,
        limit**2,
        lambda t: (function(mp.sqrt(t)) / mp.sqrt(t) - 1) / t,
        lambda t: t * mp.sqrt(t) / function(mp.sqrt(t)),
    )


def fits(digits):
    # Rounding in the reductions can leave an argument slightly outside its interval.
    half_ln2, quarter_pi = 1.001 * mp.ln2 / 2, 1.02 * mp.pi / 4
    log_limit = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)

    def atanh_ratio(t):
        return mp.atanh(mp.sqrt(t)) / mp.sqrt(t)

    return {
        "EXPM1": Fit(
            "expm1(x) = x + x^2 P(x) for |x| <= ln 2 / 2",
            -half_ln2,
            half_ln2,
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: abs(x**2 / mp.expm1(x)),
        ),
        "LOG": Fit(
            "log((1 + x) / (1 - x)) = 2x + x^3 P(x^2), where the ratio is within sqrt(2) of one",
            0,
            log_limit**2,
            lambda t: 2 * (atanh_ratio(t) - 1) / t,
            lambda t: t / 2,
        ),
        "FINE_LOG": Fit(
            "The same as 2x + 2/3 x^3 + x^5 P(x^2), with the digits that pow's exponent uses up",
            0,
            log_limit**2,
            lambda t: 2 * (atanh_ratio(t) - 1 - t / 3) / t**2,
            lambda t: t**2 / 2,
            extra_digits=7 if digits == 24 else 10,
        ),
        "SIN": odd("sin(x) = x + x^3 P(x^2) for |x| <= pi / 4", mp.sin, quarter_pi),
        "COS": Fit(
            "cos(x) = 1 + x^2 P(x^2) for |x| <= pi / 4",
            0,
            quarter_pi**2,
            lambda t: (mp.cos(mp.sqrt(t)) - 1) / t,
            lambda t: t / mp.cos(mp.sqrt(t)),
        ),
        "ASIN": odd("asin(x) = x + x^3 P(x^2) for |x| <= 1/2", mp.asin, 0.5),
        "ATAN": odd("atan(x) = x + x^3 P(x^2) for |x| <= 1", mp.atan, 1),
        "ERF": Fit(
            "erf(x) = x + x P(x^2) for |x| <= 1",
            0,
            1,
            lambda t: mp.erf(mp.sqrt(t)) / mp.sqrt(t) - 1,
            lambda t: mp.sqrt(t) / mp.erf(mp.sqrt(t)),
        ),
        "ERF_TAIL": Fit(
            "erf(1 + x) = 1 - exp(P(x)) for x from 0 until it rounds to one",
            0,
            3 if digits == 24 else 5,
            lambda x: mp.log(mp.erfc(1 + x)),
            # The floor keeps errors in the exponent small enough to act linearly.
            lambda x: mp.erfc(1 + x) / mp.erf(1 + x) + 2.0**-digits,
        ),
    }


def alternating_peaks(errors, count):
    """The positions of `count` large errors whose signs alternate."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(samples, terms):
    """The best polynomial on the `(t, target, weight)` samples, and its greatest weighted error."""
    peaks = [(2 * i + 1) * len(samples) // (2 * terms + 2) for i in range(terms + 1)]
    while True:
        chosen = [samples[i] for i in peaks]
        rows = [
            [*(t**k for k in range(terms)), (-1) ** i / weight]
            for i, (t, _, weight) in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [target for _, target, _ in chosen])
        errors = [(mp.polyval(coefficients[::-1], t) - y) * weight for t, y, weight in samples]
        worst = max(map(abs, errors))
        if worst < 1.01 * abs(level):
            return coefficients, worst
        peaks = alternating_peaks(errors, terms + 1)


def shortest(fit, digits):
    middle, radius = mp.mpf(fit.low + fit.high) / 2, mp.mpf(fit.high - fit.low) / 2
    grid = (middle - radius * mp.cospi((i + 0.5) / GRID_POINTS) for i in range(GRID_POINTS))
    samples = [(t, fit.target(t), fit.weight(t)) for t in grid]
    tolerance = 2.0 ** -(digits + fit.extra_digits + 2)
    attempts = (remez(samples, terms) for terms in itertools.count(2))
    return next(coefficients for coefficients, error in attempts if error < tolerance)


def lines():
    yield '"""Minimax polynomials, lowest power first. Written by tools/fit_polynomials.py."""'
    yield "\nfrom treadle.ir.dtypes import float32, float64"
    for name, fit in fits(DIGITS["float32"]).items():
        yield f"\n#: {fit.formula}.\n{name} = {{"
        for dtype, digits in DIGITS.items():
            yield f"    {dtype}: ("
            for coefficient in shortest(fits(digits)[name], digits):
                yield f"        {np.dtype(dtype).type(float(coefficient))!s},"
            yield "    ),"
        yield "}"


if __name__ == "__main__":
    MODULE.write_text("\n".join(lines()) + "\n")
