"""Tests how optimizers keep the ranks' weights and buffers equal."""

import pytest
import torch
from torch import nn

import thinwire as tw
from ranks import in_threads
from swarm_models import backward, batch, flat, network, one_thread  # noqa: F401
from thinwire.torch._buffers import Buffers
from thinwire.torch.decentralized import GradientAllReduce

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("moment", [0, 3])
def test_weights_that_one_rank_writes_through_tensor_data_reach_all_ranks(moment):
    def body(group):
        inner = torch.optim.SGD((model := network()).parameters(), 0)
        optimizer = GradientAllReduce(inner, model, tw.Gossip(group))
        for step in range(moment + 1):
            if (group.rank, step) == (1, moment):
                for own, new in zip(model.parameters(), network(7).parameters(), strict=True):
                    own.data.copy_(new)
            backward(model, batch(group.rank))
            optimizer.step()
        return flat(model).equal(flat(network(7)))

    assert all(in_threads(2, body))


def test_a_layer_outside_the_optimizer_starts_equal_unless_another_optimizer_trains_it():
    def body(group):
        model = network(group.rank)
        personal = torch.optim.SGD([model[0].bias], 0)
        inner = torch.optim.SGD(model[2].parameters(), 0)
        optimizer = GradientAllReduce(inner, model, tw.Gossip(group))
        backward(model, batch(group.rank))
        optimizer.step()
        personal.step()
        assert model[0].weight.equal(network(0)[0].weight)
        assert model[0].bias.equal(network(group.rank)[0].bias)

    in_threads(2, body)


def test_comparing_buffers_reads_from_the_device_once():
    class DeviceReadCounter(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            self.count += function.__name__ in ("equal", "item", "tolist", "__bool__", "cpu")
            return function(*arguments, **options or {})

    buffers = Buffers(model := nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)))
    buffers.mark(range(6))
    model[0].running_var.data[1] = 2
    model[1].running_mean = torch.zeros(4)
    with DeviceReadCounter() as reads:
        assert buffers.changed() == [False, True, False, True, False, False]
    assert reads.count == 1
