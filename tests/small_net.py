"""A small model, and ways to train it and compare the results, for the Optimizer's tests."""

import copy
import io

import torch
from torch import nn

import dmuon_fx as fx


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        self.head = nn.Linear(8, 11, bias=False)

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).tanh()))


def recipe(lr=1e-2, **options):
    return fx.chain(fx.segment_clip(1.0), fx.muon(lr, **{"weight_decay": 0.1, **options}))


def loss_of(model, seed):
    tokens = torch.randint(11, (2, 24), generator=torch.Generator().manual_seed(seed))
    inputs, targets = tokens.to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(inputs).float(), targets)


def train(model, opt, seeds):
    for seed in seeds:
        opt.zero_grad()
        loss_of(model, seed).backward()
        opt.step()


class ByHand:
    """The same training through `step_`, with a chain that may change on each step."""

    def __init__(self, model, tx):
        self.model = copy.deepcopy(model)
        self.params = dict(self.model.named_parameters())
        self.state = tx.init(self.params)

    def step(self, tx, *seeds):
        self.model.zero_grad()
        for seed in seeds:
            loss_of(self.model, seed).backward()
        tx.step_({name: p.grad for name, p in self.params.items()}, self.state, self.params)


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def saved_and_loaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True, map_location="cpu")


def twins(tx=None, device="cpu", dtype=torch.float32):
    model = Net().to(device, dtype)
    return [(each, fx.Optimizer(each.named_parameters(), tx or recipe())) for each in (model, copy.deepcopy(model))]


def listed_trace():
    """Its state names no parameter, and part of it is too large to be saved as text."""

    def update(updates, state, params):
        total = state[0] + sum(update.sum() for update in updates.values())
        return {path: update * total.mean().cos() for path, update in updates.items()}, [total, state[1] + 1]

    return fx.from_functions(lambda params: [torch.zeros(2000), torch.zeros(())], update)
