"""An elementwise rule that uses every operation that the generated passes know."""

import torch
from torch.nn.functional import hardtanh


def every_operation(update, state, leaf):
    x, y = update, leaf.param
    size = x.abs() + 0.5
    mask = ((x > 0) & (y <= 0.3) | ~(x != y)).logical_or((x < -1).logical_and((y >= 0).logical_not())) | x.isnan()
    values = [
        *(x.add(y, alpha=2), x.sub(y, alpha=3), 1 - x, -x * y, x / size, size.reciprocal(), x.lerp(y, 0.9)),
        *(x.addcmul(x, y, value=2), x.addcdiv(y, size, value=3), x**2, x**3, size**-0.7, 0.9**x, size.sqrt()),
        *(size.rsqrt(), x.exp(), x.exp2(), size.log(), size.log2(), (x * 1e-4).expm1() * 1e4, x.expm1()),
        *((size * 1e-5).log1p() * 1e5, x.floor(), x.ceil(), x.sin(), x.cos(), x.erf(), x.sigmoid(), x.tanh()),
        *(x.sign(), x.sgn(), x.relu(), x.maximum(y), x.minimum(y), x.clamp(-1, 0.5), x.clamp_min(0), x.clamp_max(0)),
        *(torch.where(mask, x, 2.0), x.masked_fill(x == y, 4), mask * y, x.half().float(), x.clone(), x.detach()),
        *(x.hardshrink(), x.hardshrink(0.1), hardtanh(x), hardtanh(x, -0.2), hardtanh(x, -2.0, 0.3)),
        *(
            torch.zeros_like(x),
            torch.ones_like(x),
            torch.full_like(x, 7),
            x.bfloat16().float(),
            torch.ops.aten.alias(x),
        ),
    ]
    return sum((i % 5 + 1) * value for i, value in enumerate(values)), state
