"""Two gloo ranks on loopback."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel

from bures_ops import BuresLoss, FrechetLoss, Moments, frechet_distance
from bures_ops.distributed import collective_device, global_batch
from bures_ops.metrics import FrechetDistance

from .cases import UNBIASED, gaussian

SPLITS = (128, 200, 256)
REAL, FAKE = gaussian(0, 256, 32), gaussian(1, 256, 32)


class Generator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.eye(32, dtype=torch.float64))

    def forward(self, z):
        return z @ self.weight


def step(model, loss, real, z):
    value = loss(real, model(z))
    value.backward()
    return value.detach(), next(model.parameters()).grad


class Trained(Generator):
    """With statistics and an average inside the module that DDP wraps."""

    def __init__(self, **options):
        super().__init__()
        self.seen, self.loss = Moments(), FrechetLoss(Moments().update(REAL), decay=0.8, **options)
        self.register_buffer("shared", torch.zeros(1))  # so that DDP has something to broadcast

    def forward(self, z):
        self.seen.update(z)
        return self.loss(super().forward(z))


def steps(model, batches):
    found = []
    for z in batches:
        model.zero_grad()
        found.append(step(model, lambda _, value: value, None, z))
    return found


def scored(real, fake):
    metric = FrechetDistance()
    for batch in real.split(50):
        metric.update(batch, real=True)
    too_early = message_of(metric.compute)
    metric.update(fake, real=False)
    first = metric.compute()
    metric.update(2 * fake, real=False)
    return too_early, first, metric.compute()


def through_a_sharded_checkpoint(folder):
    saved, resumed = (DistributedDataParallel(Trained()) for _ in range(2))
    steps(saved, FAKE.split(64))
    resumed.module.seen.update(REAL[:1])  # a checkpoint is read into tensors of its shapes
    checkpoint.save(get_model_state_dict(saved), checkpoint_id=folder)
    state = get_model_state_dict(resumed)
    checkpoint.load(state, checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    return saved.state_dict(), resumed.state_dict()


def message_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return "no error"


def gathered_off_the_cpu(rank):
    """Meta tensors stand in for a card's: reading one, which on a card is a wait, raises."""
    gather = dist.all_gather

    def on_the_cpu_alone(everyone, mine, group):
        if mine.is_cpu:
            gather(everyone, mine, group=group)

    with mock.patch.object(dist, "all_gather", on_the_cpu_alone):
        return tuple(global_batch("x", torch.empty(3 + rank, 5, device="meta"), None).shape)


def one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120)
    )
    seen = {}
    if rank == 0:  # a collective here would wait for rank 1 for ever
        seen["silent"] = BuresLoss()(REAL, FAKE)
        alone = FrechetDistance(real=Moments().update(REAL), sync_on_compute=False)
        alone.update(FAKE, real=False)
        seen["alone"] = alone.compute()
    given = FrechetDistance(real=Moments().update(REAL))
    given.update(FAKE.chunk(2)[rank], real=False)
    seen["given"] = given.compute()
    seen["sharded"] = through_a_sharded_checkpoint(f"{folder}/checkpoint")
    for split in SPLITS:
        real, z = (t.tensor_split([split])[rank] for t in (REAL, FAKE))
        seen[split] = step(
            DistributedDataParallel(Generator()), BuresLoss(distributed=True, **UNBIASED), real, z
        )
        moments = Moments().update(real + 1e6).all_reduce()
        seen["moments", split] = moments.count, moments.mean, moments.covariance
        model = Trained(distributed=True)
        shards = [batch.tensor_split([split // 4])[rank] for batch in FAKE.split(64)]
        model.seen.update(real)
        seen["average", split] = steps(DistributedDataParallel(model), shards), model.loss.state_dict()
        seen["own", split] = model.seen.count, model.seen.state_dict(), torch.cat([real, *shards])
        seen["metric", split] = scored(real, z)
    seen["devices"] = [collective_device(dist.new_group(backend=name)).type for name in ("gloo", "cuda:gloo")]
    seen["off the cpu"] = gathered_off_the_cpu(rank)
    own_group = [dist.new_group([member]) for member in range(2)][rank]
    seen["own group"] = step(
        Generator(), BuresLoss(distributed=True, process_group=own_group), REAL, FAKE[rank:]
    )
    seen["widths"] = [
        message_of(lambda: BuresLoss(distributed=True)(REAL[:, rank:], FAKE[:, rank:])),
        message_of(Moments().update(REAL[:, rank:]).all_reduce),
    ]
    torch.save(seen, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(one_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("split", SPLITS)
def test_loss_and_parameter_gradients_equal_one_processes(ranks, split):
    expected = step(Generator(), BuresLoss(**UNBIASED), REAL, FAKE)
    assert expected[0].item() == pytest.approx(2.08, abs=0.005)
    for seen in ranks:
        torch.testing.assert_close(seen[split], expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("split", SPLITS)
def test_moments_reduce_to_the_same_bits_on_every_rank(ranks, split):
    first, second = (seen["moments", split] for seen in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, (256, REAL.mean(0) + 1e6, REAL.mT.cov()), rtol=1e-12, atol=1e-9)


def test_nothing_communicates_unless_asked_or_outside_its_group(ranks):
    torch.testing.assert_close(ranks[0]["silent"], BuresLoss()(REAL, FAKE))
    for rank, seen in enumerate(ranks):
        torch.testing.assert_close(seen["own group"], step(Generator(), BuresLoss(), REAL, FAKE[rank:]))


def test_ranks_that_disagree_all_get_an_error(ranks):
    for seen in ranks:
        assert "phi_real may differ between ranks only in its number of rows" in seen["widths"][0]
        assert "differ in their number of features: [31, 32]" in seen["widths"][1]


@pytest.mark.parametrize("split", SPLITS)
def test_the_frechet_loss_and_its_gradients_equal_one_processes(ranks, split):
    model = Trained()
    expected = steps(model, FAKE.split(64)), model.loss.state_dict()
    for seen in ranks:
        torch.testing.assert_close(seen["average", split], expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("split", SPLITS[:2])
def test_ddp_leaves_each_rank_its_own_moments(ranks, split):
    for count, state, rows in (seen["own", split] for seen in ranks):
        torch.testing.assert_close((count, state["origin"] + state["offset"]), (len(rows), rows.mean(0)))


@pytest.mark.parametrize("split", SPLITS)
def test_the_metric_counts_each_ranks_samples_once(ranks, split):
    expected = [frechet_distance(REAL, fake) for fake in (FAKE, torch.cat([FAKE, 2 * FAKE]))]
    for too_early, *scores in (seen["metric", split] for seen in ranks):
        assert "256 real, 0 fake" in too_early
        torch.testing.assert_close(scores, expected, rtol=1e-10, atol=0)


def test_given_statistics_count_once_and_one_rank_may_score_alone(ranks):
    scores = [ranks[0]["alone"], *(seen["given"] for seen in ranks)]
    torch.testing.assert_close(scores, [frechet_distance(REAL, FAKE)] * 3, rtol=1e-10, atol=0)


def test_a_sharded_checkpoint_restores_the_statistics_and_the_average(ranks):
    for saved, resumed in (seen["sharded"] for seen in ranks):
        assert resumed["module.seen.count"] == 256
        torch.testing.assert_close(resumed, saved, rtol=0, atol=0)


def test_a_group_is_reached_from_a_device_that_it_has(ranks):
    assert [seen["devices"] for seen in ranks] == [["cpu", "cuda"]] * 2


def test_gathering_a_batch_reads_nothing_from_its_device(ranks):
    assert [seen["off the cpu"] for seen in ranks] == [(7, 5)] * 2


def test_without_a_process_group_a_process_is_the_only_rank():
    assert BuresLoss(distributed=True)(REAL, FAKE) == BuresLoss()(REAL, FAKE)
    assert Trained(distributed=True)(FAKE) == Trained()(FAKE)
    assert Moments().update(REAL).all_reduce().count == 256
