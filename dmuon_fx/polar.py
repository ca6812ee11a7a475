"""Schedules, and the orthogonalization algorithm, written once over swappable products.

A schedule is an odd scalar function that pushes every singular value of a unit-norm matrix towards 1.

`X` has unit Frobenius norm and its short side first. Every square matrix below is a function of `R = XXᵀ`, so all of
them commute and their products are symmetric. Steps therefore accumulate in a square `Q`, and only `X ← QX` touches
the long side (Gram Newton-Schulz: Zhang, Amsel, Chen and Dao, 2026).
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

type Quintic = tuple[float, float, float]

# Each quintic is fitted on a range this much wider than exact arithmetic would give it.
_MARGIN = 1.02


@dataclass(frozen=True)
class Schedule:
    """An optional rational step `x(p + q / (1 + kx²))`, then quintics `ax + bx³ + cx⁵`. Call it to evaluate it."""

    quintics: tuple[Quintic, ...]
    rational: tuple[float, float, float] | None = None
    """`(k, p, q)`."""
    name: str = field(default="custom", compare=False)

    def __call__[T](self, x: T) -> T:
        y: np.ndarray = x  # type: ignore[assignment]  # or a float, or a tensor
        if self.rational:
            k, p, q = self.rational
            y = y * (p + q / (1 + k * y**2))
        for a, b, c in self.quintics:
            y = a * y + b * y**3 + c * y**5
        return y  # type: ignore[return-value]


type ScheduleLike = Schedule | Iterable[Iterable[float]]


def as_schedule(schedule: ScheduleLike) -> Schedule:
    if isinstance(schedule, Schedule):
        return schedule
    try:
        quintics = tuple((float(a), float(b), float(c)) for a, b, c in schedule)
    except (TypeError, ValueError):
        quintics = ()
    if not quintics or not all(math.isfinite(value) for quintic in quintics for value in quintic):
        raise ValueError(
            f"schedule is {schedule!r}. "
            "Pass fx.HALLEY, fx.POLAR_EXPRESS, fx.YOU, fx.JORDAN or a list of finite (a, b, c)."
        )
    return Schedule(quintics)


def halley(quintics: int = 1, lower: float = 1.2e-3) -> Schedule:
    """One weighted Halley step for singular values in `[lower, 1]`, then `quintics` best-fitting quintics.

    The weights are those of Nakatsukasa, Bai and Gygi (2010). More quintics give a tighter polar factor.
    """
    if not isinstance(quintics, int) or quintics < 1:
        raise ValueError(f"quintics is {quintics!r}. It must be a whole number of at least 1.")
    if not 1e-3 <= lower < 1:
        raise ValueError(f"lower is {lower}. It must be in [1e-3, 1): below that, 16-bit products diverge.")
    d = (4 * (1 - lower**2) / lower**4) ** (1 / 3)
    a = math.sqrt(1 + d) + math.sqrt(2 - d + 2 * (2 - lower**2) / (lower**2 * math.sqrt(1 + d)))
    b = (a - 1) ** 2 / 4
    k = a + b - 1
    rational = (k, b / k, a - b / k)
    low, high = Schedule((), rational)(lower), 1.0
    steps = []
    for _ in range(quintics):
        quintic, error = _closest_quintic_to_one(low / _MARGIN, high * _MARGIN)
        steps.append(quintic)
        low, high = 1 - error, 1 + error
    name = "HALLEY" if (quintics, lower) == (1, 1.2e-3) else f"halley(quintics={quintics}, lower={lower})"
    return Schedule(tuple(steps), rational, name)


def _closest_quintic_to_one(low: float, high: float) -> tuple[Quintic, float]:
    """The odd quintic with the least largest distance from 1 on `[low, high]`, and that distance (Remez exchange)."""
    x = np.linspace(low, high, 4)
    for _ in range(20):
        a, b, c, error = np.linalg.solve(np.stack([x, x**3, x**5, [1, -1, 1, -1]], axis=1), np.ones(4))
        x[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return (float(a), float(b), float(c)), float(abs(error))


HALLEY = halley()

# Amsel, Persson, Musco and Gower, arXiv 2505.16932, with DMuon's safety factor of 1.05 on each step's input.
POLAR_EXPRESS = Schedule(
    tuple(
        (a / 1.05, b / 1.05**3, c / 1.05**5)
        for a, b, c in (
            (8.28721201814563, -23.595886519098837, 17.300387312530933),
            (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
            (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
            (3.3184196573706015, -2.488488024314874, 0.51004894012372),
            (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
        )
    ),
    name="POLAR_EXPRESS",
)

# You Jiacheng's coefficients.
YOU = Schedule(
    (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    name="YOU",
)

# Keller Jordan's original Muon, and torch.optim.Muon's default.
JORDAN = Schedule(((3.4445, -4.7750, 2.0315),) * 5, name="JORDAN")


# Rounding gives R small negative eigenvalues, which grow with the square of the slopes until R is formed afresh.
_MOST_GROWTH = 45.0


class Products[Wide, Square](Protocol):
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


def polar[Wide, Square](products: Products[Wide, Square], x: Wide, schedule: Schedule) -> Wide:
    quintics = schedule.quintics
    if schedule.rational:
        x = products.apply(_halley_then_quintic(products, x, schedule.rational, quintics[0]), x)
        quintics = quintics[1:]
    for steps in _restarts(quintics, products.gram_space_pays):
        x = products.apply(_quintics(products, products.gram(x), steps), x)
    return x


def _halley_then_quintic[Wide, Square](
    products: Products[Wide, Square], x: Wide, rational: tuple[float, float, float], quintic: Quintic
) -> Square:
    k, p, q = rational
    a = products.gram(x, scale=k, shift=1.0, to_invert=True)
    h = products.inverse(a)
    # The next Gram matrix is R(pI + qH)², which RH = (I - H)/k and R = (A - I)/k bring down to one product.
    r = products.symmetric(-q * q / k, h, h, [(p * p / k, a), (q * (q - 2 * p) / k, h)], shift=p * (2 * q - p) / k)
    return _quintics(products, r, [quintic], start=(q, h, p))


def _quintics[Wide, Square](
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
