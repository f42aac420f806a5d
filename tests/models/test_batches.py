"""A model whose `squeeze()` drops the batch axis of a single sample."""

import pytest
import torch
from torch import nn

from tests.engine.support import CLASSES, Bench, Net, assert_alike
from tests.support import assert_close, small

# How each model ends, and the smallest batch that it gets.
ENDINGS = {
    "only the axis is lost": (lambda logits: logits, 1),
    "a later step fails": (lambda logits: logits.log_softmax(1), 2),
}


def squeezing(ending, squeeze=torch.squeeze):
    def forward(net, x):
        return ending(net.fc(squeeze(net.pool(net.conv(x).tanh()))))

    return lambda: Net(
        forward, conv=nn.Conv2d(2, 4, 3), pool=nn.AdaptiveAvgPool2d(1), fc=nn.Linear(4, CLASSES)
    )


@pytest.mark.parametrize(("ending", "smallest"), ENDINGS.values(), ids=ENDINGS)
def test_one_sample_gets_the_output_that_it_has_in_a_batch(ending, smallest):
    bench = Bench(squeezing(ending))
    network, x = bench.network, bench.examples
    assert network.survey.smallest_batch == smallest
    assert_close(tuple(network.forward(x[:1])), tuple(part[:1] for part in network.forward(x)))


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
@pytest.mark.parametrize("ending", [ending for ending, _ in ENDINGS.values()], ids=ENDINGS)
def test_it_trains_as_the_model_that_keeps_the_axis(ending, engine):
    def method(client):
        client.fit()
        client.fit("head")
        client.state["gradient"] = client.gradient()

    options = {"sizes": (1, 5, 1), "training": {"batch_size": 1}}
    if engine == "compiled":
        options["dtype"] = torch.float32
    ours = Bench(squeezing(ending), **options).run(engine, method)
    theirs = Bench(squeezing(ending, lambda h: h.flatten(1)), **options).run("loop", method)
    assert_alike(ours, theirs, 1e-5 if engine == "compiled" else 1e-8)


def test_a_client_with_one_validation_sample_is_scored(tmp_path, run):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self, classes, axes):\n"
        "        super().__init__()\n"
        "        self.gru, self.out = nn.GRU(3, 8, batch_first=True), nn.Linear(8, classes)\n"
        "        self.axes = axes\n"
        "    def forward(self, x):\n"
        "        return self.out(self.gru(x)[1].squeeze(*self.axes))\n"
    )
    data = {
        "source": {"name": "synthetic", "samples": 60, "features": [4, 3], "classes": 2},
        "partition": {"name": "iid", "clients": 6},
    }
    ours, theirs = (
        run(
            small(
                data=data,
                model={"name": f"{tmp_path}/net.py:Net", "axes": axes},
                personalize={"name": "lp", "epochs": 1},
            )
        )
        for axes in ([], [0])
    )
    for method in ("fedavg", "lp"):
        assert ours.results[method]["val"] == pytest.approx(theirs.results[method]["val"], rel=1e-4)
