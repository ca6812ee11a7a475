"""Small helpers for trees of tensors."""

import optree
import torch


def random_like(tree):
    return optree.tree_map(torch.randn_like, tree)


def clone(tree):
    return optree.tree_map(lambda x: x.detach().clone(), tree)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def first_update(tx, grads, params=None):
    """The updates of a fresh state; the parameters default to the gradients' values."""
    params = clone(grads) if params is None else params
    return tx.update(grads, tx.init(params), params)[0]
