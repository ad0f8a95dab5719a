"""Which networks each phase moves, and how."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gan.methods import METHODS
from tests.gan.builders import FAMILIES, flat_weights, small_trainer

G, D = {"generator"}, {"discriminator"}
MOVES = {
    **{name: [G | D] for name in ("gan", "bures", "frobenius", "gdpp", "pacgan2", "unrolled")},
    "alt-bures": [G, G | D],
    "wgan-gp": [D, D, D, D, D, G],
    "mdgan-v1": [D, {"encoder"}, G],
    "mdgan-v2": [{"manifold_discriminator"}, G | {"encoder"}, D, G],
    "veegan": [G | D | {"reconstructor"}],
}
ALTERNATING = {name: [G, D] for name in ("gan", "bures", "frobenius", "gdpp", "pacgan2")} | {
    "alt-bures": [G, G, D]
}


def moved_by_each_phase(trainer):
    moved = []
    for phase in trainer.phases:
        before = {name: flat_weights(net) for name, net in trainer.networks.items()}
        assert all(loss.isfinite() for loss in trainer.run_phase(phase).values())
        moved.append(
            {name for name, net in trainer.networks.items() if not flat_weights(net).equal(before[name])}
        )
    return moved


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_moves_the_right_networks_on_every_family(method, family):
    trainer = small_trainer(method, family)
    trainer.advance()
    special = {"resnet": ALTERNATING, "mlp": {"wgan-gp": [D] * 10 + [G]}}.get(family, {})
    assert moved_by_each_phase(trainer) == (MOVES | special)[method]
    assert trainer.is_finite()


def test_the_bures_term_reaches_only_the_generator():
    plain, diverse = small_trainer("gan"), small_trainer("bures")
    plain.advance()
    diverse.advance()
    assert flat_weights(plain.networks["discriminator"]).equal(
        flat_weights(diverse.networks["discriminator"])
    )
    assert not flat_weights(plain.networks["generator"]).equal(flat_weights(diverse.networks["generator"]))


@pytest.mark.parametrize("family", ["mlp", "dcgan", "resnet"])
def test_updates_equal_plain_adam_on_the_same_gradients(family):
    trainer = small_trainer("gan", family, steps=4)
    config, ours = trainer.config, trainer.parameters["generator"] + trainer.parameters["discriminator"]
    twins = [p.detach().clone(memory_format=torch.contiguous_format) for p in ours]
    adam = torch.optim.Adam(twins, betas=(config.beta1, config.beta2), eps=1e-7, foreach=False)
    for step in range(3):
        trainer.advance()
        adam.param_groups[0]["lr"] = 5e-4 * (1 - step / 4) if family == "resnet" else 1e-3
        for twin, p in zip(twins, ours, strict=True):
            twin.grad = p.grad.contiguous()
        adam.step()
    torch.testing.assert_close(twins, ours, rtol=0, atol=1e-6)


def test_alt_bures_has_one_adam_state_for_both_generator_steps():
    trainer = small_trainer("alt-bures")
    trainer.advance()
    steps = {name: {int(s["step"]) for s in adam.state.values()} for name, adam in trainer.optimizers.items()}
    assert steps == {"generator": {2}, "discriminator": {1}}


def test_unrolling_leaves_the_discriminator_and_its_optimiser_alone():
    trainer = small_trainer("unrolled")
    trainer.advance()
    before = copy.deepcopy(trainer.state_dict())
    trainer.phases[0].losses(trainer.draws)
    torch.testing.assert_close(trainer.state_dict(), before, rtol=0, atol=0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.name().partition("::")[2].partition(".")[0])
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("method", METHODS)
def test_a_step_reads_no_value_back_from_the_device(method):
    trainer = small_trainer(method, "dcgan")
    trainer.advance()
    with Operations() as seen:
        trainer.advance()
    assert "convolution_backward" in seen.names
    assert not seen.names & {"_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "gdpp"])
def test_a_step_never_waits_for_the_gpu(method, amp):
    trainer = small_trainer(method, "dcgan", torch.device("cuda"), amp=amp)
    trainer.advance()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.advance()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.is_finite()


@pytest.mark.parametrize("family", ["mlp", "dcgan"])
@pytest.mark.parametrize("method", METHODS)
def test_amp_stays_close_to_float32(method, family):
    # With the weights held still, every phase meets the same networks in both precisions.
    exact, mixed = (
        small_trainer(method, family, batch_size=16, amp=amp, learning_rate=0.0) for amp in (False, True)
    )
    wanted, got = exact.advance(), mixed.advance()
    torch.testing.assert_close(got, wanted, rtol=0.05, atol=0.05)
    assert any(got[name] != wanted[name] for name in got)
    moving = small_trainer(method, family, batch_size=16, amp=True)
    for _ in range(2):
        moving.advance()
    assert moving.is_finite()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "family", "backend"),
    [
        *((name, "dcgan", "aot_eager") for name in METHODS),
        ("bures", "mlp", "inductor"),
        ("alt-bures", "mlp", "inductor"),
    ],
)
def test_compiled_networks_give_the_same_losses(method, family, backend):
    torch.compiler.reset()
    # With the weights held still, rounding cannot grow from one phase to the next.
    eager, compiled = (small_trainer(method, family, batch_size=8, learning_rate=0.0) for _ in range(2))
    compiled.compile(backend=backend)
    for _ in range(2):
        torch.testing.assert_close(compiled.advance(), eager.advance(), rtol=1e-4, atol=1e-4)
    for name, parameters in eager.parameters.items():
        wanted, got = (
            torch.cat([p.grad.flatten() for p in ps]) for ps in (parameters, compiled.parameters[name])
        )
        assert (got - wanted).norm() <= 1e-2 * wanted.norm()
        assert compiled.networks[name].state_dict().keys() == eager.networks[name].state_dict().keys()
