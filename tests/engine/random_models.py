"""Small models and tasks that are put together at random, from parts that users write.

A plain part can run in cohorts. A tricky one cannot, and many show that only after some training.
"""

from contextlib import ExitStack

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations

from rayfl.models.tasks import Classification
from tests.engine.support import CLASSES

WIDTH = 6
NEVER = 1e-12  # a dropout that draws, but drops nothing, so that the engines can be compared
GLOBAL_HOOKS = ExitStack()  # the test closes it


class Part(nn.Module):
    """`function(part, h)`, with a layer `a` and any further attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.a = function, nn.Linear(WIDTH, WIDTH)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, h):
        return self.function(self, h)


def changed(layer, change):
    change(layer)
    return layer


def linear():
    return nn.Linear(WIDTH, WIDTH)


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


class Scaled(nn.Linear):
    def forward(self, h):
        return functional.linear(h, self.weight / self.weight.norm(), self.bias)


class ClipsGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        return h

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.05, 0.05)


def residual_in_place(part, h):
    out = part.a(h)
    out += h
    return functional.relu(out, inplace=True)


def keeps_its_output(part, h):
    part.last, part.rows = part.a(h), h.size(0)
    with torch.no_grad():
        part.activity = part.last.abs().mean()
    return part.last


def aliased(part, h):
    out = kept = part.a(h)
    out += h
    return functional.dropout(out.relu() + kept, NEVER)


def aliased_view(part, h):
    out = part.a(h)
    half = out[:, :3]
    half *= 2
    return out


def capped_in_passing(part, h):
    out = part.a(h)
    return part.cap(out) + out


def max_norm(part, h):
    part.a.weight.data = torch.renorm(part.a.weight.data, 2, 0, 1.0)
    return part.a(h)


def clamps_its_weights(part, h):
    for parameter in part.parameters():
        parameter.data.clamp_(-0.6, 0.6)
    return part.a(h)


def warms_up(part, h):
    part.calls += 1
    return part.a(h) * (1 if part.calls < 25 else 2)


def warms_up_in_a_closure():
    calls = []

    def function(part, h):
        calls.append(None)
        return part.a(h) * (1 if len(calls) < 60 else 2)

    return Part(function)


def keeps_a_mean(part, h):
    if part.training:
        part.mean = 0.5 * part.mean + 0.5 * h.detach().mean(0)
    return part.a(h - part.mean)


def counts_in_a_buffer(part, h):
    part.calls += part.training
    return part.a(h) * (1 + part.calls / 10)


def rescaled_without_gradient(part, h):
    out = part.a(h)
    with torch.no_grad():
        scale = (out.norm(dim=1, keepdim=True) / 3).clamp(min=1)
    return out / scale


def swallows_the_trace_error(part, h):
    try:
        return part.a(h) * len(h)
    except RuntimeError:
        return part.a(h)


def under_a_global_hook():
    def doubled(layer, inputs, output):
        return 2 * output if type(layer) is nn.Linear else None

    GLOBAL_HOOKS.enter_context(register_module_forward_hook(doubled))
    return linear()


def replace_forward(layer):
    layer.forward = functional.softsign


PLAIN = {
    "linear": linear,
    "relu in place": lambda: nn.Sequential(linear(), nn.ReLU(inplace=True)),
    "residual in place": lambda: Part(residual_in_place),
    "batchnorm": lambda: nn.BatchNorm1d(WIDTH, eps=0.1),
    "untracked batchnorm": lambda: nn.BatchNorm1d(WIDTH, eps=0.1, track_running_stats=False),
    "layernorm": lambda: nn.LayerNorm(WIDTH, eps=0.1),
    "dropout": lambda: nn.Dropout(NEVER),
    "functional dropout": lambda: Part(lambda part, h: functional.dropout(part.a(h), NEVER, part.training)),
    "tied": tied,
    "reused": lambda: Part(lambda part, h: part.a(part.a(h).tanh())),
    "zero": lambda: Part(lambda part, h: h + part.b(part.a(h).tanh()), b=zeroed(linear())),
    "gate": lambda: Part(lambda part, h: h + part.gate * part.a(h), gate=nn.Parameter(torch.zeros(()))),
    "frozen": lambda: linear().requires_grad_(False),
    "subclass": lambda: Scaled(WIDTH, WIDTH),
    "branch on the mode": lambda: Part(lambda part, h: part.a(h) * (1.5 if part.training else 1)),
    "mask": lambda: Part(lambda part, h: part.a(h) * part.mask, mask=nn.Buffer(torch.arange(WIDTH) % 2)),
    "where": lambda: Part(lambda part, h: torch.where(h > 0, part.a(h), h / 2)),
    "keeps its output": lambda: Part(keeps_its_output),
    "reads its device": lambda: Part(lambda part, h: part.a(h).to(next(part.parameters()).device)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 2, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d((2, 1)),
        nn.Flatten(),
    ),
}
TRICKY = {
    "aliased": lambda: Part(aliased),
    "aliased view": lambda: Part(aliased_view),
    "capped in passing": lambda: Part(capped_in_passing, cap=nn.Hardtanh(-50, 50, inplace=True)),
    "tensor hook": lambda: changed(linear(), lambda a: a.weight.register_hook(lambda g: g.clamp(-50, 50))),
    "forward hook": lambda: changed(linear(), lambda a: a.register_forward_hook(lambda _, x, y: y + x[0])),
    "backward hook": lambda: changed(
        linear(), lambda a: a.register_full_backward_pre_hook(lambda _, g: (g[0].clamp(-50, 50),))
    ),
    "global hook": under_a_global_hook,
    "replaced forward": lambda: changed(linear(), replace_forward),
    "own backward": lambda: Part(lambda part, h: ClipsGradient.apply(part.a(h))),
    "rescaled without gradient": lambda: Part(rescaled_without_gradient),
    "batch deviation": lambda: Part(lambda part, h: part.a(h / (h.std() + 1))),
    "rare batch limit": lambda: Part(lambda part, h: part.a(h) / (part.a(h).abs().max() / 4).clamp(min=1)),
    "earlier samples": lambda: Part(lambda part, h: part.a(h) + h.cumsum(0) / 10),
    "batch size": lambda: Part(lambda part, h: part.a(h) * (1 + 1 / h.size(0))),
    "gated batch mean": lambda: Part(
        lambda part, h: h + part.gate * h.mean(0), gate=nn.Parameter(torch.zeros(WIDTH))
    ),
    "statistics switched off": lambda: changed(
        nn.BatchNorm1d(WIDTH, eps=0.1), lambda norm: setattr(norm, "track_running_stats", False)
    ),
    "mean in a buffer": lambda: Part(keeps_a_mean, mean=nn.Buffer(torch.zeros(WIDTH))),
    "mean in an attribute": lambda: Part(keeps_a_mean, mean=torch.zeros(WIDTH)),
    "counter in a buffer": lambda: Part(counts_in_a_buffer, calls=nn.Buffer(torch.zeros(()))),
    "counter": lambda: Part(warms_up, calls=0),
    "counter in a closure": warms_up_in_a_closure,
    "max norm": lambda: Part(max_norm),
    "clamps its weights": lambda: Part(clamps_its_weights),
    "norm of its weights": lambda: Part(lambda part, h: part.a(h) / sum(p.norm() for p in part.parameters())),
    "parametrized": lambda: parametrizations.weight_norm(linear()),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "branch on the data": lambda: Part(lambda part, h: part.a(h) if h.mean() > 0 else h + part.a.bias),
    "swallows the trace error": lambda: Part(swallows_the_trace_error),
}


def assembled(parts, has_zero_head):
    """A function that builds the model."""

    def build():
        head = nn.Linear(WIDTH, CLASSES)
        middle = [(PLAIN | TRICKY)[name]() for name in parts]
        return nn.Sequential(linear(), *middle, zeroed(head) if has_zero_head else head)

    return build


def class_weights():
    return torch.tensor([1.0, 0.2, 3.0])


class Weighted(Classification):
    def losses(self, output, y):
        return functional.cross_entropy(output, y, class_weights(), reduction="none")


class WeightedMean(Weighted):
    def losses(self, output, y):
        return super().losses(output, y) / class_weights()[y].mean()


class BalancedByBatch(Classification):
    def losses(self, output, y):
        return super().losses(output + (y.bincount(minlength=CLASSES) + 1).log(), y)


class Hardest(Classification):
    def losses(self, output, y):
        plain = super().losses(output, y)
        return plain * (plain >= plain.median() - 1e-6)


class Noisy(Classification):
    def losses(self, output, y):
        return super().losses(output + torch.randn(output.shape), y)


class Annealed(Classification):
    _calls: int = 0

    def losses(self, output, y):
        self._calls += 1
        return super().losses(output, y) * (1 if self._calls < 10 else 0.5)


PLAIN_TASKS = (Classification, Weighted, WeightedMean, BalancedByBatch, Hardest, Noisy)
