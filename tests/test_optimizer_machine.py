"""Random histories of a run, through `fx.Optimizer` and `torch.optim.AdamW` side by side."""

import random

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import dmuon_fx as fx
from small_net import saved_and_loaded

SHAPES = {"a": (3, 4), "b": (4,), "c": (2, 3, 2), "d": (), "e": (5, 2), "f": (3,)}
SCHEDULE = fx.warmup_cosine(0.1, 10, 80, end=0.01)


class Run:
    """Both sides. Ours reads the schedule from the chain's count; torch's is told the rate on each step."""

    def __init__(self, seed, scheduled):
        self.rng, self.scheduled, self.steps = random.Random(seed), scheduled, 0
        values = {name: torch.randn(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
        self.models = [nn.ParameterDict({name: x.clone() for name, x in values.items()}) for _ in range(2)]
        self.unused = self.rng.sample(sorted(SHAPES), len(SHAPES))
        self.groups = [([self.unused.pop(), self.unused.pop()], {})]
        self.ours = self.new_optimizer()
        self.theirs = torch.optim.AdamW(self.given(1, *self.groups[0]), 0.1, weight_decay=0.05)

    def given(self, side, names, entries):
        return [{"params": [(name, self.models[side][name]) for name in names], **entries}]

    def new_optimizer(self):
        shuffled = [self.given(0, self.rng.sample(names, len(names)), entries)[0] for names, entries in self.groups]
        return fx.Optimizer(shuffled, fx.adamw_update(SCHEDULE if self.scheduled else 0.1, weight_decay=0.05))

    def pick(self):
        name = self.rng.choice([name for names, _ in self.groups for name in names])
        return [(opt, model[name]) for opt, model in zip((self.ours, self.theirs), self.models, strict=True)]

    def step(self):
        for name, shape in SHAPES.items():
            grad, absent = torch.randn(shape, dtype=torch.float64), self.rng.random() < 0.25
            for model in self.models:
                model[name].grad = None if absent or not model[name].requires_grad else grad.clone()
        if self.scheduled:
            for group in self.theirs.param_groups:
                group["lr"] = float(SCHEDULE(self.steps))
        self.ours.step()
        self.theirs.step()
        self.steps += 1

    def restart_one(self):
        clears = self.rng.random() < 0.5
        for opt, param in self.pick():
            if (entry := opt.state.get(param) if clears else opt.state.pop(param, None)) is not None:
                entry.clear()

    def restart_all(self):
        self.ours.state.clear()
        self.theirs.state.clear()

    def freeze_or_thaw(self):
        for _, param in self.pick():
            param.requires_grad_(not param.requires_grad)
            param.grad = None

    def add_group(self):
        if self.unused:
            self.groups.append(([self.unused.pop()], {"betas": (0.8, 0.9), "weight_decay": self.rng.random()}))
            self.ours.add_param_group(*self.given(0, *self.groups[-1]))
            self.theirs.add_param_group(*self.given(1, *self.groups[-1]))

    def change_entry(self):
        index, value = self.rng.randrange(len(self.groups)), self.rng.uniform(0, 0.1)
        key = self.rng.choice(["weight_decay", "eps"] + ["lr"] * (not self.scheduled))
        self.ours.param_groups[index][key] = self.theirs.param_groups[index][key] = value

    def save_and_load(self):
        saved = saved_and_loaded(self.ours.state_dict())
        self.ours = self.ours if self.rng.random() < 0.3 else self.new_optimizer()
        self.ours.load_state_dict(saved)

    def save_and_load_by_name(self):
        if all(param.requires_grad for param in self.models[0].values()):  # torch's helpers drop frozen ones' state
            options = StateDictOptions(flatten_optimizer_state_dict=self.rng.random() < 0.5)
            saved = saved_and_loaded(get_optimizer_state_dict(self.models[0], self.ours, options=options))
            self.ours = self.new_optimizer()
            set_optimizer_state_dict(self.models[0], self.ours, saved, options=options)


WEIGHTS = {Run.step: 12, Run.restart_one: 3, Run.restart_all: 0.5, Run.freeze_or_thaw: 2, Run.add_group: 1}
WEIGHTS |= {Run.change_entry: 2, Run.save_and_load: 3, Run.save_and_load_by_name: 3}


@pytest.mark.parametrize("seed", range(6))
def test_any_history_gives_the_weights_of_torchs_adamw(seed):
    torch.manual_seed(seed)
    run, history = Run(seed, scheduled=seed % 2), []
    with fx.use_backend("torch" if seed < 4 else "auto"):
        for event in run.rng.choices(list(WEIGHTS), WEIGHTS.values(), k=70):
            history.append(event.__name__)
            event(run)
            torch.testing.assert_close(*map(dict, run.models), rtol=0, atol=1e-12, msg=lambda x: f"{x}\n{history}")
    assert run.ours.chain_state["count"] == run.steps
