"""The orthogonalization algorithm, written once over swappable products.

`X` has unit Frobenius norm and its short side first. Every square matrix below is a function of `R = XXᵀ`, so all of
them commute and their products are symmetric. Steps therefore accumulate in a square `Q`, and only `X ← QX` touches
the long side (Gram Newton-Schulz: Zhang, Amsel, Chen and Dao, 2026).
"""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from .schedules import Quintic, Schedule

Wide = TypeVar("Wide")
Square = TypeVar("Square")

# Rounding gives R small negative eigenvalues, which grow with the square of the slopes until R is formed afresh.
_MOST_GROWTH = 45.0


class Products(Protocol[Wide, Square]):
    gram_space_pays: bool
    """Whether three square products cost less than forming `QX` and its Gram matrix."""

    def gram(self, x: Wide, scale: float = 1.0, shift: float = 0.0, to_invert: bool = False) -> Square:
        """`scale·XXᵀ + shift·I`."""

    def inverse(self, a: Square) -> Square:
        """`A⁻¹`, for a Gram matrix made `to_invert`."""

    def symmetric(
        self,
        scale: float,
        a: Square,
        b: Square,
        addends: Sequence[tuple[float, Square]],
        shift: float = 0.0,
        to_apply: bool = False,
    ) -> Square:
        """`scale·AB + Σ weight·addend + shift·I`, for commuting `A` and `B`."""

    def apply(self, q: Square, x: Wide) -> Wide:
        """`QX`, for a square made `to_apply`."""


def polar(products: Products[Wide, Square], x: Wide, schedule: Schedule) -> Wide:
    quintics = schedule.quintics
    if schedule.rational:
        x = products.apply(_halley_then_quintic(products, x, schedule.rational, quintics[0]), x)
        quintics = quintics[1:]
    for steps in _restarts(quintics, products.gram_space_pays):
        x = products.apply(_quintics(products, products.gram(x), steps), x)
    return x


def _halley_then_quintic(
    products: Products[Wide, Square], x: Wide, rational: tuple[float, float, float], quintic: Quintic
) -> Square:
    k, p, q = rational
    a = products.gram(x, scale=k, shift=1.0, to_invert=True)
    h = products.inverse(a)
    # The next Gram matrix is R(pI + qH)², which RH = (I - H)/k and R = (A - I)/k bring down to one product.
    r = products.symmetric(-q * q / k, h, h, [(p * p / k, a), (q * (q - 2 * p) / k, h)], shift=p * (2 * q - p) / k)
    return _quintics(products, r, [quintic], start=(q, h, p))


def _quintics(
    products: Products[Wide, Square],
    r: Square,
    steps: Sequence[Quintic],
    start: tuple[float, Square, float] | None = None,
) -> Square:
    """The `Q` of these steps. It is carried as `gain·P + shift·I`: a stored identity would swamp `P` in 16 bits."""
    carried = start
    for i, (a, b, c) in enumerate(steps):
        last = i == len(steps) - 1
        if last and not carried:
            return products.symmetric(c, r, r, [(b, r)], shift=a, to_apply=True)
        z = products.symmetric(c, r, r, [(b, r)])
        if carried:
            gain, p, shift = carried
            p = products.symmetric(gain, p, z, [(a * gain, p), (shift, z)], shift=last * a * shift, to_apply=last)
            carried = (1.0, p, a * shift)
        else:
            carried = (1.0, z, a)
        if not last:
            half = products.symmetric(1.0, r, z, [(a, r)])
            r = products.symmetric(1.0, z, half, [(a, half)])
    assert carried
    return carried[1]


def _restarts(quintics: Sequence[Quintic], gram_space: bool) -> list[list[Quintic]]:
    """The steps in groups that share a Gram matrix: two at first, then up to three. The direct form has one each."""
    groups: list[list[Quintic]] = []
    for step in quintics:
        longest = 1 if not gram_space else 2 if len(groups) == 1 else 3
        if (
            groups
            and len(groups[-1]) < longest
            and abs(math.prod(a for a, _, _ in [*groups[-1], step])) <= _MOST_GROWTH
        ):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups
