"""``compress`` in a swarm, with hosts that are loops in this process, over loopback."""

import copy
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import data

import thinwire as tw
import thinwire.torch
from elastic_hosts import Host, Run, network, sync, train_for_rounds, train_until
from ranks import eventually, free_port
from ranks import thinwire as thinwire_command
from swarms import SECRET
from thinwire.swarm import Version
from thinwire.torch._elastic import batches, catch_up, transfer
from thinwire.torch._elastic.records import RoundLog, RoundRecord

LOW_RANK = {"codec": "lowrank:rank=4", "local_steps": 8}
ONLY_AT_SYNC = {"codec": "none", "local_steps": 10**6, "sgd": True}


@pytest.fixture
def run():
    with Run() as made:
        yield made


@pytest.fixture
def requests(monkeypatch):
    """Lists what hosts ask each other for, as (donor, kind of request)."""
    asked, start = [], transfer.Donors.start

    def record(self, donor, *query):
        asked.append((donor, query[0]))
        return start(self, donor, *query)

    monkeypatch.setattr(transfer.Donors, "start", record)
    return asked


def donors_of_values(requests):
    return {donor for donor, kind in requests if kind == "values"}


def test_a_slow_host_counts_by_what_it_has_done(run):
    hosts = [run.add(**ONLY_AT_SYNC).join() for _ in range(3)]
    eventually(lambda: all(host.handle._host._peer.run.pace.plan for host in hosts))
    steps = 6, 2, 0
    for host, count in zip(hosts, steps, strict=True):
        for _ in range(count):
            host.step()
    own = [host.weights() for host in hosts]
    sync(*hosts)
    expected = {name: (6 * own[0][name] + 2 * own[1][name]) / 8 for name in own[0]}
    torch.testing.assert_close(hosts[2].weights(), expected, atol=1e-6, rtol=0)
    assert not torch.allclose(own[0]["0.weight"], own[1]["0.weight"], atol=1e-4)
    assert [host.handle.samples for host in hosts] == [8] * 3


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        (LOW_RANK, torch.float32),
        (LOW_RANK, torch.bfloat16),
        ({"codec": "int4+ef", "local_steps": 8}, torch.float64),
    ],
    ids=["auto", "lowrank", "bf16", "feedback"],
)
def test_hosts_learn_and_end_with_the_same_weights_and_buffers(run, options, dtype):
    hosts = [run.add(network(seed, norm=True).to(dtype), **options).join() for seed in range(3)]
    before = hosts[0].loss(256).item()
    for _ in range(2):
        train_for_rounds(12, *hosts)
        for _ in range(100):
            for host in hosts[:2]:  # So the counts of BatchNorm's batches differ too.
                host.step(0)
        sync(*hosts)
    sync(*hosts)
    assert hosts[2].loss(256).item() < before / 10
    assert hosts[2].model[1].running_var.min() > 0
    assert hosts[0].handle.decision.local_steps > 1


def test_a_newcomer_gets_what_a_host_has_learnt_alone(run):
    first = run.add(**LOW_RANK)
    start = first.weights()
    for _ in range(320):
        first.step(0.003)
    first.handle.sync()  # So that its mirror has the very last steps too.
    second = run.add(network(seed=5), **LOW_RANK).join()
    assert 318 <= second.handle.step <= 320
    for name, x in first.weights().items():
        assert (second.weights()[name] - x).norm() < 0.02 * (x - start[name]).norm()


def with_frozen_base(seed=0):
    model = network()
    torch.manual_seed(0)
    model.register_parameter("base", nn.Parameter(torch.randn(2**21), requires_grad=False))
    torch.manual_seed(seed)
    nn.init.normal_(model[0].weight.requires_grad_(False), std=0.2)
    return model


def test_a_newcomer_fetches_only_what_differs_while_the_others_train(run):
    hosts = [run.add(with_frozen_base(), **LOW_RANK) for _ in range(2)]
    train_for_rounds(8, *hosts)
    late = run.add(with_frozen_base(seed=1), **LOW_RANK)
    with ThreadPoolExecutor() as pool:
        train_until((joining := pool.submit(late.join)).done, *hosts)
    joining.result()
    assert late.handle.stats()["bytes_received"] < late.model.base.nbytes / 4
    assert late.model[0].weight.equal(hosts[0].model[0].weight)
    assert late.handle.step > 8
    train_for_rounds(4, *hosts, late)
    sync(*hosts, late)


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 4))


def test_a_download_comes_from_several_hosts_and_outlives_one(run, requests, monkeypatch, caplog):
    hosts = [run.add(wide(), **LOW_RANK) for _ in range(3)]
    train_for_rounds(8, *hosts)
    receive, received = transfer.Download._receive, []

    @torch.enable_grad()
    def receive_slowly(self, donors, pending, spans):
        """The run moves on between the pieces, and then loses a donor."""
        if len(received) == 3:
            hosts.pop().close()
        if len(received) in (0, 4):
            train_for_rounds(3, *hosts)
        if is_received := receive(self, donors, pending, spans):
            received.extend([sum(stop - start for _, start, stop in spans)])
        return is_received

    monkeypatch.setattr(transfer.Download, "_receive", receive_slowly)
    late = run.add(wide(), **LOW_RANK).join()
    assert len(donors_of_values(requests)) == 3
    assert sum(received) == sum(p.numel() for p in late.model.parameters())
    train_for_rounds(4, *hosts, late)
    sync(*hosts, late)
    assert "differed" not in caplog.text


@pytest.mark.parametrize("missed", [2, 12])
def test_a_host_that_is_back_soon_only_replays(run, requests, missed, caplog):
    *others, leaver = [run.add(wide(), **LOW_RANK) for _ in range(3)]
    train_for_rounds(8, *others, leaver)
    saved = leaver.save()
    leaver.close()
    train_for_rounds(missed, *others)
    requests.clear()
    back = run.add(wide(), saved=saved, **LOW_RANK).join()
    assert {kind for _, kind in requests} == {"rounds"}
    if missed > 8:  # Its own steps are too old to keep.
        shared = back.peer.run.mirror.slices["0.weight"].shared
        eventually(lambda: others[0].peer.run.mirror.slices["0.weight"].shared.equal(shared))
        assert not back.model[0].weight.equal(leaver.model[0].weight)
    train_for_rounds(4, *others, back)
    sync(*others, back)
    assert "differed" not in caplog.text


@pytest.mark.parametrize("newest_first", [True, False])
@pytest.mark.parametrize("went_on_alone", [False, True])
def test_the_newest_checkpoint_prevails_in_any_order(run, newest_first, went_on_alone):
    first, second = [run.add(**LOW_RANK) for _ in range(2)]
    train_for_rounds(4, first, second)
    old, outdated = second.save(), second.weights()["3.weight"]
    train_for_rounds(24, first, second)
    second.close()
    if went_on_alone:
        eventually(lambda: first.peer._is_alone)
        for _ in range(200):
            first.step()
    new, step, expected = first.save(), first.handle.step, first.weights()["3.weight"]
    first.close()

    hosts = []
    for saved in (new, old) if newest_first else (old, new):
        hosts.append(run.add(saved=saved, **LOW_RANK).join())
    sync(*hosts)
    assert all(step - 1 <= host.handle.step <= step for host in hosts)
    assert (hosts[0].weights()["3.weight"] - expected).norm() < (outdated - expected).norm() / 2


def test_steps_that_were_sent_after_the_checkpoint_count_once(run):
    first = run.add(**ONLY_AT_SYNC)
    for _ in range(200):
        first.step(0.005)
    eventually(lambda: first.peer._tally.solo_steps == 200)
    saved, expected = first.save(), first.weights()
    second = run.add(**ONLY_AT_SYNC).join()
    sync(first, second)
    first.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catch_up, "_SHORT_ABSENCE", 1000)
        back = run.add(saved=saved, **ONLY_AT_SYNC).join()
    sync(second, back)
    assert back.handle.samples == 200
    torch.testing.assert_close(back.weights(), expected, atol=1e-5, rtol=0)


def test_a_sync_waits_for_a_host_that_is_slow_to_fetch_buffers(run, monkeypatch):
    hosts = [run.add(network(norm=True), **LOW_RANK) for _ in range(3)]
    train_for_rounds(4, *hosts)
    hosts[2].step()  # Its count of batches is now in the minority.
    take_extras, rounds = catch_up.CatchUp.take_extras, []

    def let_rounds_pass(self, donor):
        self._presence.is_downloading = True  # The others still take it for finishing.
        self._presence.report()
        before = hosts[0].peer.run.version.step
        eventually(lambda: hosts[0].peer.run.version.step > before + 1)
        rounds.append(hosts[0].peer.has_synced.is_set())
        take_extras(self, donor)

    monkeypatch.setattr(catch_up.CatchUp, "take_extras", let_rounds_pass)
    sync(*hosts)
    assert rounds == [False]


def test_a_checkpoint_that_two_hosts_load_counts_once(run):
    first = run.add()
    for _ in range(40):
        first.step(0)
    saved = first.save()
    first.close()
    sync(*(hosts := [run.add(saved=saved).join() for _ in range(2)]))
    assert [host.handle.samples for host in hosts] == [40, 40]


def test_a_host_that_is_left_alone_seldom_copies_its_weights(run):
    stays, leaver = [run.add(**LOW_RANK) for _ in range(2)]
    train_for_rounds(4, stays, leaver)
    leaver.close()
    eventually(lambda: stays.peer.hosts == 1)
    reads = set()
    for _ in range(64):
        stays.step()
        reads |= {(part.name, part.read_at) for part in stays.peer.run.mirror.slices.values()}
    assert len(reads) <= 6 * len(stays.peer.run.mirror.slices)


def test_a_peer_on_its_own_list_begins_the_run_even_if_it_cannot_dial_itself():
    public = f"127.0.0.1:{free_port()}"  # As a router that forwards only from outside.
    with tw.Swarm("test", SECRET, public, "127.0.0.1", announce=public, timeout=5) as swarm:
        assert swarm.address == public


def test_a_host_that_resumes_alone_goes_on_in_the_data(run):
    seen, saved = [], None
    for _ in range(2):
        host = run.add(saved=saved)
        loader = iter(host.handle.prepare(data.DataLoader(range(20_000), 4)))
        eventually(lambda: host.join().peer._is_alone)  # noqa: B023
        for _ in range(50):
            seen += next(loader).tolist()
            host.step(0)
        saved = host.save()
        host.close()
    assert seen[:200] == list(range(200))
    assert 200 <= seen[200] < 1500


def test_a_returning_host_takes_the_frozen_tensors_of_the_run(run):
    stays, leaver = [run.add(with_frozen_base(seed), **LOW_RANK) for seed in range(2)]
    train_for_rounds(4, stays, leaver)
    state = leaver.handle.state_dict()
    leaver.close()
    back = run.add(with_frozen_base(seed=1), **LOW_RANK)
    back.handle.load_state_dict(state)
    assert back.join().model[0].weight.equal(with_frozen_base()[0].weight)


def test_a_download_starts_again_if_the_run_goes_back_to_a_checkpoint(run, monkeypatch):
    donor, other = [run.add(wide(), **LOW_RANK) for _ in range(2)]
    train_for_rounds(2, donor, other)
    saved = donor.save()
    train_for_rounds(8, donor, other)
    other.close()
    receive, resumed = transfer.Download._receive, []

    def replace_the_donor(*arguments):
        if not resumed:
            resumed.append(run.add(wide(), saved=saved, **LOW_RANK))
            donor.close()
            resumed[0].join()
        return receive(*arguments)

    monkeypatch.setattr(transfer.Download, "_receive", replace_the_donor)
    monkeypatch.setattr(transfer, "STALL_SECONDS", 1)
    late = run.add(wide(), **LOW_RANK).join()
    sync(late, *resumed)


def test_steps_taken_alone_outweigh_a_shorter_run_from_an_older_checkpoint(run):
    first, second = [run.add(**LOW_RANK) for _ in range(2)]
    train_for_rounds(4, first, second)
    old = second.save()
    second.close()
    eventually(lambda: first.peer._is_alone)
    for _ in range(3000):
        first.step(0)
    new, expected = first.save(), first.weights()["3.weight"]
    first.close()

    others = [run.add(saved=old, **LOW_RANK), run.add(**LOW_RANK)]
    train_for_rounds(10, *others)
    outdated = others[0].weights()["3.weight"]
    sync(*others, run.add(saved=new, **LOW_RANK).join())
    assert (others[0].weights()["3.weight"] - expected).norm() < (outdated - expected).norm() / 4


@pytest.mark.parametrize(("damage", "count"), [("values", 3), ("values", 2), ("plan", 3)])
def test_a_host_that_differs_repairs_itself(run, damage, count, caplog):
    *sound, damaged = [run.add(**LOW_RANK) for _ in range(count)]
    train_for_rounds(8, *sound, damaged)
    with damaged.peer.lock:
        if damage == "values":
            damaged.peer.run.mirror.slices["3.weight"].shared[5, 7] = 1e6
        else:
            damaged.peer.run.mirror.slices["3.weight"].has_still_rows = True
    train_for_rounds(12, *sound, damaged)
    sync(*sound, damaged)
    assert caplog.text.count("differed from the others") == 1
    assert damaged.model[3].weight.abs().max() < 10


def test_a_host_with_a_nan_harms_no_other_and_gives_up_if_it_recurs(run):
    *sound, sick = [run.add(sgd=True, **LOW_RANK) for _ in range(3)]
    train_for_rounds(4, *sound, sick)
    sick.model[3].weight.data[0, 0] = torch.nan
    sick.step()
    train_until(lambda: sick.model[3].weight.isfinite().all(), *sound, sick)
    sync(*sound, sick)
    sick.model[0].weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(FloatingPointError, match="diverged"):
        train_until(lambda: False, *sound, sick)
    sync(*sound)
    assert all(x.isfinite().all() for x in sound[0].model.parameters())


def test_rows_that_no_host_has_moved_stay_where_they_are(run):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = nn.Embedding(600, 4)

        def forward(self, x):
            return self.table(x[:, 0].abs().mul(100).long().clamp(max=299))

    hosts = [run.add(Lookup(), codec="eden2", local_steps=4) for _ in range(2)]
    train_for_rounds(8, *hosts)
    sync(*hosts)
    moved = (hosts[0].model.table.weight != Lookup().table.weight).any(1)
    assert moved[:50].all()
    assert not moved[300:].any()


def test_training_goes_on_when_the_swarm_is_closed(run):
    hosts = [run.add() for _ in range(2)]
    train_for_rounds(4, *hosts)
    hosts[0].swarm.close()
    for host in hosts:
        before = host.digest()
        host.step()
        host.handle.sync()
        assert host.digest() != before
    assert copy.deepcopy(hosts[0].model)(torch.ones(1, 32)).isfinite().all()


def test_a_host_with_another_model_or_options_is_told_so_and_harms_nobody(run):
    hosts = [run.add() for _ in range(2)]
    train_for_rounds(2, *hosts)
    with pytest.raises(tw.MismatchError, match="another model"):
        run.add(network(norm=True)).join()
    with pytest.raises(tw.MismatchError, match="another codec"):
        run.add(codec="int8").join()
    other = run.add(network(norm=True), run.enter_context(tw.Swarm("other", SECRET)))
    other.handle.load_state_dict(hosts[0].handle.state_dict())
    with pytest.raises(ValueError, match="another model's"):
        other.join()
    sync(*hosts)


def test_a_dropped_model_is_freed_and_leaves_the_run(run):
    stays, dropped = run.add(), Host(swarm := run.swarm())
    train_for_rounds(2, stays, dropped)
    weight = weakref.ref(dropped.model[0].weight)
    del dropped
    gc.collect()
    assert weight() is None
    stays.handle.sync()
    assert [bool(peer.progress) for peer in swarm.peers() if peer.id == swarm.id] == [False]


def test_mistakes_are_named(run):
    swarm, model = run.swarm(), network()
    optimizer = torch.optim.SGD(model.parameters())
    for options, message in [
        ({"optimizer": None}, "pass optimizer="),
        ({"local_steps": 1}, "CollaborativeOptimizer"),
        ({"codec": "topk"}, "fixed group"),
        ({"weight_codec": "int8"}, "left to PyTorch"),
        ({"optimizer": torch.optim.SGD(network().parameters())}, "holds none"),
    ]:
        with pytest.raises(ValueError, match=message):
            thinwire.torch.compress(model, group=swarm, **{"optimizer": optimizer} | options)
    model[0].requires_grad_(False)
    host = run.add(model, swarm)
    host.step()
    with pytest.raises(RuntimeError, match="already joined"):
        host.handle.load_state_dict(host.handle.state_dict())
    model[0].requires_grad_(True)
    with pytest.raises(ValueError, match="thawed"):
        host.step()


def test_an_unreachable_run_is_explained():
    with tw.Swarm("test", SECRET) as gone:
        address = gone.address
    with pytest.raises(tw.TimeoutError, match=r"refused.*Start that peer first.*firewall"):
        tw.Swarm("test", SECRET, address, timeout=0.3)


class Numbers(data.IterableDataset):
    def __iter__(self):
        return iter(range(20_000))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: data.DataLoader(range(20_000), 4, shuffle=True),
        lambda: data.DataLoader(range(20_000), 4),
        lambda: data.DataLoader(range(20_000), 4, sampler=data.SubsetRandomSampler(range(20_000))),
        lambda: data.DataLoader(Numbers(), 4),
    ],
    ids=["shuffled", "in order", "own sampler", "iterable"],
)
def test_hosts_take_different_samples(run, make_loader):
    hosts, seen = [run.add(local_steps=4) for _ in range(2)], [[], []]
    loaders = [iter(host.handle.prepare(make_loader())) for host in hosts]
    for host in hosts:
        host.join()
    for _ in range(100):
        for host, loader, own in zip(hosts, loaders, seen, strict=True):
            while not host.handle._stock.ranges:  # On a busy machine the rounds may fall behind.
                host.step()
            own += next(loader).tolist()
            host.step()
    assert len({*seen[0], *seen[1]}) == 800


def test_a_host_without_positions_takes_batches_of_its_own():
    def first_batches(host_seed):
        (stock := batches.Stock()).seed(host_seed)
        loader = batches.share_out(data.DataLoader(range(999), 8, shuffle=True), stock, 0, 0, 1)
        return [set(batch.tolist()) for batch in loader]

    first, second = first_batches(1), first_batches(2)
    assert len(first) == 125
    assert not any(batch in second for batch in first)


def test_the_log_forgets_old_rounds_and_knows_other_branches():
    versions = [Version(i, i, 7 * i) for i in range(6)]
    log = RoundLog(versions[0], max_bytes=350)
    for version in versions[1:]:
        log.add(RoundRecord(version, [], [], [], [bytes(100)]))
    assert [record.version for record in log.after(versions[2])] == versions[3:]
    assert log.after(versions[5]) == []
    assert log.after(versions[1]) is log.after(Version(3, 3, 1)) is log.after(Version(6, 6)) is None


def test_status_shows_each_host(run):
    hosts = [run.add() for _ in range(2)]
    train_for_rounds(4, *hosts)
    train_until(
        lambda: all(
            json.loads(it)["seconds_since_round"]
            for it in hosts[0].swarm.get("training hosts").values()
        ),
        *hosts,
    )
    arguments = "status", "test", hosts[0].swarm.address
    text = thinwire_command(*arguments, THINWIRE_SECRET=SECRET).stdout
    for words in ("training, step", "a step", "samples/s", "link", "last round"):
        assert text.count(words) == 2, text
    peers = json.loads(thinwire_command(*arguments, "--json", THINWIRE_SECRET=SECRET).stdout)
    assert [0 < peer["training"]["step"] <= hosts[0].handle.step + 1 for peer in peers] == [
        True
    ] * 2


def test_a_stored_state_resumes(run):
    """Never rewrite the file: later versions must open it too."""
    saved = Path(__file__).with_name("stored").joinpath("swarm_host.pt").read_bytes()
    host = run.add(saved=saved, **LOW_RANK).join()
    late = run.add(network(seed=3), **LOW_RANK).join()
    assert late.handle.step >= 100
    assert (
        late.loss(256)
        < run.add(network(), run.enter_context(tw.Swarm("other", SECRET))).loss(256) / 10
    )
    train_for_rounds(4, host, late)
    sync(host, late)
