"""A plan in words."""

from collections.abc import Sequence

from .plan import Plan
from .stages import Stage


def explain(stages: Sequence[Stage], plan: Plan) -> str:
    routes = zip(plan.leaves, plan.routes, strict=True)
    return "\n".join(f"{leaf.path}: {' > '.join(stages[i].name for i in route)}" for leaf, route in routes)
