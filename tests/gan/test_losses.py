"""Each method's losses against its definition, written again in NumPy float64 on the same draws."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

from gan.methods import METHODS
from gan.methods.frobenius import frobenius_term
from gan.methods.gdpp import gdpp_term
from tests.gan.builders import small_trainer


class Tape:
    """Passes draws on and keeps them in order."""

    def __init__(self, draws):
        self.draws, self.kept = draws, defaultdict(list)

    def __getattr__(self, kind):
        def draw(*args):
            value = getattr(self.draws, kind)(*args)
            self.kept[kind].append(value.double().numpy())
            return value

        return draw


class Net:
    def __init__(self, module, activation=np.tanh):
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        self.weights = [p.detach().double().numpy() for layer in layers for p in (layer.weight, layer.bias)]
        self.activation = activation

    def phi(self, x):
        for w, b in zip(self.weights[:-2:2], self.weights[1:-2:2], strict=True):
            x = self.activation(x @ w.T + b)
        return x

    def __call__(self, x):
        return self.phi(x) @ self.weights[-2].T + self.weights[-1]

    def backward(self, x, d_out):
        """The gradients of a tanh network's weights, and of its input."""
        w1, b1, w2, _, w3, _ = self.weights
        h1, h2 = np.tanh(x @ w1.T + b1), self.phi(x)
        d2 = (d_out @ w3) * (1 - h2**2)
        d1 = (d2 @ w2) * (1 - h1**2)
        return [d1.T @ x, d1.sum(0), d2.T @ h1, d2.sum(0), d_out.T @ h2, d_out.sum(0)], d1 @ w1


def sp(logits):
    return np.logaddexp(0, logits).mean()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def bures(a, b):
    x, y = unit(a - a.mean(0)), unit(b - b.mean(0))
    return len(x) + len(y) - 2 * np.linalg.svd(x @ y.T, compute_uv=False).sum()


def frobenius(a, b):
    x, y = unit(a - a.mean(0)), unit(b - b.mean(0))
    return ((x.T @ x - y.T @ y) ** 2).sum()


def gdpp(a, b):
    (real, u), (fake, v) = (np.linalg.eigh(unit(rows) @ unit(rows).T) for rows in (a, b))
    u, v = (m * np.sign(m[np.abs(m).argmax(0), range(len(m))]) for m in (u, v))
    return 1e-4 * ((fake - real) ** 2).mean() - ((real - real.min()) / np.ptp(real) * (u * v).sum(0)).sum()


def halved(d, real, fake):
    return (sp(-d(real)) + sp(d(fake))) / 2


def expected(method, phase, nets, x, z, uniform):
    g, d, e = nets["generator"], nets["discriminator"], nets.get("encoder")
    term = {"bures": bures, "frobenius": frobenius, "gdpp": gdpp}.get(method)
    if term:
        value = term(d.phi(x[0]), d.phi(g(z[0])))
        generator = (sp(-d(g(z[0]))) + value) / 2
        return {"generator": generator, method: value, "discriminator": halved(d, x[0], g(z[0]))}
    match method, phase:
        case ("gan", 0) | ("alt-bures", 1):
            return {"generator": sp(-d(g(z[0]))), "discriminator": halved(d, x[0], g(z[0]))}
        case "alt-bures", 0:
            return {"bures": bures(d.phi(x[0]), d.phi(g(z[0])))}
        case "pacgan2", 0:
            real, fake = np.hstack(x), np.hstack([g(z[0]), g(z[1])])
            return {"generator": sp(-d(fake)), "discriminator": halved(d, real, fake)}
        case "wgan-gp", 10:
            return {"generator": -d(g(z[0])).mean()}
        case "wgan-gp", _:
            between = x[0] + uniform[0] * (g(z[0]) - x[0])
            slope = d.backward(between, np.ones((len(between), 1)))[1]
            penalty = ((np.linalg.norm(slope, axis=1) - 1) ** 2).mean()
            return {"discriminator": d(g(z[0])).mean() - d(x[0]).mean() + 5 * penalty, "penalty": penalty}
        case "mdgan-v1", 0:
            return {"discriminator": halved(d, x[0], g(z[0]))}
        case "mdgan-v1", 1 | 2:
            r = g(e(x[0]))
            extra = 0.2 * ((x[0] - r) ** 2).sum(1).mean() + 0.4 * sp(-d(r))
            return {"regulariser": extra} if phase == 1 else {"generator": sp(-d(g(z[0]))) + extra}
        case "mdgan-v2", 0:
            return {"manifold_discriminator": halved(nets["manifold_discriminator"], x[0], g(e(x[0])))}
        case "mdgan-v2", 1:
            r, d1 = g(e(x[0])), nets["manifold_discriminator"]
            return {"autoencoder": ((x[0] - r) ** 2).sum(1).mean() + 0.01 * sp(-d1(r))}
        case "mdgan-v2", 2:
            return {"discriminator": halved(d, g(e(x[0])), g(z[0]))}
        case "mdgan-v2", 3:
            return {"generator": sp(-d(g(z[0])))}
        case "veegan", 0:
            f = nets["reconstructor"]
            fake, real = d(np.hstack([z[0], g(z[0])])), d(np.hstack([f(x[0]) + z[1], x[0]]))
            error = ((z[0] - f(g(z[0]))) ** 2).sum(1).mean() / 2
            return {
                "generator": fake.mean() + error,
                "reconstruction": error,
                "discriminator": sp(-fake) + sp(real),
            }
    raise AssertionError(f"no definition of phase {phase} of {method}")


def warmed(method, **choices):
    """After a few steps the biases and Adam's moments are no longer zero."""
    trainer = small_trainer(method, batch_size=16, **choices)
    for _ in range(5):
        trainer.advance()
    return trainer


def copies(trainer):
    def relu(x):
        return x.clip(0)

    return {
        name: Net(net, relu if name == "reconstructor" else np.tanh) for name, net in trainer.networks.items()
    }


def record(trainer, phase):
    tape = Tape(trainer.draws)
    losses = phase.losses(tape)
    return losses, tape.kept["real"], tape.kept["latents"], tape.kept["uniform"]


def assert_losses(losses, reference):
    assert {name: v.item() for name, v in losses.items()} == pytest.approx(reference, rel=2e-5, abs=2e-5)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "unrolled"])
def test_losses_follow_the_definition(method):
    """Each phase meets the networks as the one before left them."""
    trainer = warmed(method)
    draws, reusing = trainer.draws, {"mdgan-v1": (1, 2), "mdgan-v2": (1, 3)}.get(method, ())
    for number, phase in enumerate(trainer.phases):
        before, trainer.draws = copies(trainer), Tape(draws)
        losses = trainer.run_phase(phase)
        if number not in reusing:
            drawn = [trainer.draws.kept[kind] for kind in ("real", "latents", "uniform")]
        assert_losses(losses, expected(method, number, before, *drawn))


@pytest.mark.parametrize(
    ("method", "number", "loss", "network"),
    [
        ("wgan-gp", 0, "discriminator", "discriminator"),
        ("mdgan-v1", 1, "regulariser", "encoder"),
        ("mdgan-v1", 2, "generator", "generator"),
        ("mdgan-v2", 1, "autoencoder", "encoder"),
        ("mdgan-v2", 1, "autoencoder", "generator"),
        ("mdgan-v2", 3, "generator", "generator"),
    ],
)
def test_gradients_through_a_penalty_or_a_kept_batch_follow_the_definition(method, number, loss, network):
    trainer = warmed(method)
    trainer.draws = tape = Tape(trainer.draws)
    for phase in trainer.phases[: number + 1]:
        nets = copies(trainer)
        trainer.run_phase(phase)
    drawn = [tape.kept[kind][-1:] for kind in ("real", "latents", "uniform")]
    weights, gradients = nets[network].weights, [p.grad.double().numpy() for p in trainer.parameters[network]]
    rng = np.random.default_rng(0)
    # Along our own gradient alone, a missing part at right angles to it would not show.
    for direction in (gradients, [rng.standard_normal(w.shape) for w in weights]):
        ends = []
        for h in (1e-6, -1e-6):
            nets[network].weights = [w + h * step for w, step in zip(weights, direction, strict=True)]
            ends.append(expected(method, number, nets, *drawn)[loss])
        ours = sum((gradient * step).sum() for gradient, step in zip(gradients, direction, strict=True))
        assert ours == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("method", ["bures", "frobenius", "gdpp"])
def test_weight_is_the_papers_lambda(method):
    """Algorithm 1 minimises V_G + lambda B^2. Halving the sum leaves the balance of the two alone."""
    trainer = warmed(method, weight=3.0)
    losses, x, z, _ = record(trainer, trainer.phases[0])
    g, d = copies(trainer).values()
    term = expected(method, 0, copies(trainer), x, z, None)[method]
    assert 2 * losses["generator"].item() == pytest.approx(sp(-d(g(z[0]))) + 3 * term, rel=2e-5, abs=2e-5)


@pytest.mark.parametrize(("method", "term"), [("gan", None), ("bures", bures), ("gdpp", gdpp)])
def test_the_resnet_schedule_averages_two_groups_against_one_real_batch(method, term):
    trainer = warmed(method, alternate=True)
    g, d = copies(trainer).values()
    losses, (x,), groups, _ = record(trainer, trainer.phases[0])
    assert len(groups) == 2
    terms = {method: np.mean([term(d.phi(x), d.phi(g(z))) for z in groups])} if term else {}
    assert_losses(losses, {"generator": (sp(-d(g(np.vstack(groups)))) + sum(terms.values())) / 2} | terms)
    losses, (), (z,), _ = record(trainer, trainer.phases[1])
    assert_losses(losses, {"discriminator": halved(d, x, g(z))})


def unrolled_discriminator(trainer, g, x, z):
    d, adam = copies(trainer)["discriminator"], trainer.optimizers["discriminator"]
    states = [adam.state[p] for p in trainer.parameters["discriminator"]]
    m, v = ([state[key].double().numpy() for state in states] for key in ("exp_avg", "exp_avg_sq"))
    for t, (real, latents) in enumerate(zip(x, z, strict=True), start=trainer.step + 1):
        both = np.vstack([real, g(latents)])
        is_real = (np.arange(len(both)) < len(real))[:, None]
        for i, gradient in enumerate(d.backward(both, (1 / (1 + np.exp(-d(both))) - is_real) / len(both))[0]):
            m[i], v[i] = 0.5 * m[i] + 0.5 * gradient, 0.999 * v[i] + 0.001 * gradient**2
            d.weights[i] = d.weights[i] - 1e-3 * m[i] / (1 - 0.5**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-7)
    return d


def test_unrolled_differentiates_through_five_adam_steps():
    trainer = warmed("unrolled")
    losses, x, z, _ = record(trainer, trainer.phases[0])
    assert len(x) == len(z) == 6
    g, d = copies(trainer).values()
    ahead = unrolled_discriminator(trainer, g, x[1:], z[1:])
    assert_losses(losses, {"generator": sp(-ahead(g(z[0]))), "discriminator": halved(d, x[0], g(z[0]))})

    gradients = [
        t.double().numpy() for t in torch.autograd.grad(losses["generator"], trainer.parameters["generator"])
    ]

    def slope(judge):
        ends = []
        for h in (1e-6, -1e-6):
            moved = copies(trainer)["generator"]
            moved.weights = [w + h * gradient for w, gradient in zip(g.weights, gradients, strict=True)]
            ends.append(sp(-judge(moved)(moved(z[0]))))
        return (ends[0] - ends[1]) / 2e-6

    ours = sum((gradient**2).sum() for gradient in gradients)
    assert ours == pytest.approx(slope(lambda g: unrolled_discriminator(trainer, g, x[1:], z[1:])), rel=1e-3)
    assert ours != pytest.approx(slope(lambda g: ahead), rel=2e-2), "merely looking ahead must differ"


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
@pytest.mark.parametrize(("ours", "reference"), [(frobenius_term, frobenius), (gdpp_term, gdpp)])
def test_diversity_terms_and_their_gradients_for_tall_and_wide_features(shape, ours, reference):
    a, b, direction = np.random.default_rng(0).standard_normal((3, *shape))
    fake = torch.tensor(b, requires_grad=True)
    value = ours(torch.tensor(a), fake)
    value.backward()
    slope = (reference(a, b + 1e-6 * direction) - reference(a, b - 1e-6 * direction)) / 2e-6
    assert value.item() == pytest.approx(reference(a, b), rel=1e-5)
    assert (fake.grad.numpy() * direction).sum() == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("term", [frobenius_term, gdpp_term])
@pytest.mark.parametrize("shape", [(8, 4), (4, 8)])
@pytest.mark.parametrize("make", [torch.eye, torch.ones, torch.zeros])
def test_repeated_and_zero_eigenvalues_give_a_moderate_gradient(term, shape, make):
    other = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for real, fake in [(other, make(*shape)), (make(*shape), other.clone()), (make(*shape), make(*shape))]:
        value = term(real, fake.requires_grad_())
        value.backward()
        assert value.isfinite()
        assert fake.grad.abs().max() < 100


def test_gdpp_passes_a_nan_on_instead_of_raising():
    assert gdpp_term(torch.eye(4), torch.full((4, 4), torch.nan)).isnan()
