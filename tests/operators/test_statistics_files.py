import pickle

import numpy as np
import pytest
import torch

from bures_ops import Moments, frechet_distance

from .cases import gaussian
from .test_moments import Model, assert_describes

ROWS, OTHER = (np.random.default_rng(seed).standard_normal((200, 16)) for seed in (24, 25))
MU, SIGMA = ROWS.mean(0), np.cov(ROWS.T)


def test_saved_statistics_can_grow_and_pytorch_fid_reads_them(tmp_path):
    rows, path = gaussian(0, 30, 4), tmp_path / "real.npz"
    Moments().update(rows[:20]).save(path)
    assert_describes(Moments.load(path).update(rows[20:]), rows)
    pytorch_fid = pytest.importorskip("pytorch_fid.fid_score")
    mu, sigma = pytorch_fid.compute_statistics_of_path(str(path), None, 1, 4, "cpu")
    np.testing.assert_allclose(mu, rows[:20].mean(0))
    np.testing.assert_allclose(sigma, rows[:20].mT.cov())
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_grows_keeps_its_extractor_and_image_size(tmp_path):
    path = tmp_path / "real.npz"
    np.savez(path, format_version=1, mu=MU, sigma=SIGMA, count=200, extractor="timm/tiny", image_size=8)
    Moments.load(path).update(OTHER).save(path)
    with np.load(path) as saved:
        assert (saved["count"], saved["extractor"], saved["image_size"]) == (400, "timm/tiny", 8)
    replaced = Moments.load(path)
    replaced.load_state_dict(Moments().update(OTHER).state_dict())
    replaced.save(path)
    with np.load(path) as saved:
        assert set(saved) == {"format_version", "mu", "sigma", "count"}


def test_format_version_1_opens(tmp_path):
    np.savez(tmp_path / "v1.npz", format_version=1, mu=[2.0, 0], sigma=[[2.0, 0], [0, 0]], count=2)
    assert_describes(Moments.load(tmp_path / "v1.npz"), torch.tensor([[1.0, 0], [3, 0]]))


@pytest.mark.parametrize("dtype", ["<f4", "<f8", ">f8"])
def test_pytorch_fid_files_load_but_cannot_grow(tmp_path, dtype):
    mu, sigma = np.arange(3).astype(dtype), np.asfortranarray(np.eye(3) + 1).astype(dtype)
    np.savez_compressed(tmp_path / "fid.npz", mu=mu, sigma=sigma, notes=np.array([{"any": "object"}]))
    Moments.load(tmp_path / "fid.npz").save(tmp_path / "again.npz")
    for name in ("fid.npz", "again.npz"):
        loaded = Moments.load(str(tmp_path / name))
        assert (loaded.count, loaded.mean.tolist(), loaded.covariance.tolist()) == (
            None,
            mu.tolist(),
            sigma.tolist(),
        )
    grown = Moments().update(torch.ones(2, 3))
    for attempt in (
        lambda: loaded.update(torch.ones(2, 3)),
        lambda: loaded.merge(grown),
        lambda: grown.merge(loaded),
    ):
        with pytest.raises(ValueError, match="no sample count"):
            attempt()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mu": MU, "sigma": np.triu(SIGMA)}, "'sigma' is no covariance.* not symmetric. It is triangular"),
        ({"mu": MU, "sigma": np.linalg.cholesky(SIGMA)}, "It is triangular"),
        ({"mu": MU, "sigma": -SIGMA}, "'sigma' is no covariance.* negative eigenvalue"),
        ({"mu": MU, "sigma": ROWS.std(0)}, r"got \(16,\) and \(16,\)"),
        ({"mu": np.zeros(2), "sigma": np.eye(3)}, "must have shape"),
        ({"mu": np.array([0, np.nan]), "sigma": np.eye(2)}, "'mu' must hold finite real numbers"),
        ({"mu": np.zeros(2), "sigma": np.eye(2) * 1j}, "'sigma' must hold real numbers"),
        ({"mu": np.array([0, None]), "sigma": np.eye(2)}, "allow_pickle"),
        ({"mu": np.zeros(2), "sigma": np.eye(2), "count": 1}, "'count' must be"),
        ({"format_version": 2}, "needs a newer bures-ops"),
    ],
)
def test_a_wrong_archive_is_named_with_its_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "wrong.npz", **arrays)
    with pytest.raises(ValueError, match=f"wrong.npz .*{message}"):
        Moments.load(tmp_path / "wrong.npz")


def test_other_files_are_refused_and_never_unpickled(tmp_path):
    path = tmp_path / "stats.npz"
    Moments().update(gaussian(0, 9, 4)).save(path)
    for content in (b"", path.read_bytes()[:200], pickle.dumps({"mu": np.zeros(2), "sigma": np.eye(2)})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"not a whole \.npz"):
            Moments.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    rows, path = gaussian(0, 9, 4), tmp_path / "stats.npz"
    Moments().update(rows).save(path)

    def disk_full(file, **arrays):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="no space"):
        Moments().update(2 * rows).save(path)
    assert_describes(Moments.load(path), rows)
    assert list(tmp_path.iterdir()) == [path]


def write_npz(path, arrays):
    with open(path, "wb") as file:
        np.savez(file, **arrays)


def write_tensors(path, arrays, **options):
    torch.save({key: torch.tensor(value) for key, value in arrays.items()}, path, **options)


WRITERS = {
    "npz": write_npz,
    "tensors": write_tensors,
    "tensors, not in a zip": lambda path, arrays: write_tensors(
        path, arrays, _use_new_zipfile_serialization=False
    ),
    "arrays in a pt": lambda path, arrays: torch.save(arrays | {"fid": np.float64(3), "note": "x"}, path),
    "nested": lambda path, arrays: torch.save({"step": 4, "statistics": arrays}, path),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "arrays",
    [
        {"mean": MU, "cov": SIGMA},
        {"mu_ref": MU, "sigma_ref": SIGMA},
        {"sigma1": SIGMA, "mu1": MU},
        {"mean": MU[None], "covariance": SIGMA, "std": MU**2},
    ],
    ids=" ".join,
)
def test_a_plain_pair_is_found_by_its_names(tmp_path, writer, arrays):
    WRITERS[writer](tmp_path / "stats.pt", arrays)
    allowed = torch.serialization.get_safe_globals()
    score = frechet_distance(Moments.load(tmp_path / "stats.pt"), OTHER)
    assert score.item() == pytest.approx(0.884029, abs=5e-7)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_a_tuple_stored_moments_and_a_checkpoint_load(tmp_path):
    model, path = Model(), tmp_path / "stats.pth"
    model.real.update(ROWS)
    for stored in (model.real, model.real.state_dict(), {"epoch": 2, "state_dict": model.state_dict()}):
        torch.save(stored, path)
        assert_describes(Moments.load(path), torch.tensor(ROWS))
    torch.save((torch.tensor(MU, requires_grad=True), SIGMA), path)
    np.savez(tmp_path / "unnamed.npz", MU, SIGMA)
    for unnamed in (path, tmp_path / "unnamed.npz"):
        assert Moments.load(unnamed).mean.tolist() == MU.tolist()


def test_keys_choose_among_pairs_and_a_count_goes_with_its_own_pair(tmp_path):
    path = tmp_path / "stats.npz"
    np.savez(path, mu=MU, sigma=SIGMA, count=200, mu_s=MU[:4], sigma_s=SIGMA[:4, :4], n=200)
    assert_describes(Moments.load(path), torch.tensor(ROWS))
    spatial = Moments.load(path, keys=("mu_s", "sigma_s"))
    assert (spatial.features, spatial.count) == (4, None)
    assert_describes(Moments.load(path, keys=("mu_s", "sigma_s", "n")), torch.tensor(ROWS[:, :4]))
    with pytest.raises(ValueError, match=r"has no 'cov', only .*'sigma_s'"):
        Moments.load(path, keys=("mu", "cov"))
    with pytest.raises(ValueError, match="keys must name"):
        Moments.load(path, keys="mu")


@pytest.mark.parametrize(
    "arrays",
    [
        {"mu_real": MU, "sigma_real": SIGMA, "mu_fake": MU, "sigma_fake": SIGMA},
        {"a": MU, "b": MU, "c": SIGMA},
        {"m": MU, "s": SIGMA},
        {"mean": MU, "C": SIGMA},
        {"arr_0": ROWS[:, 0], "arr_1": ROWS},
        {"mean": MU, "precision": SIGMA},
        {"mean": MU, "inv_cov": SIGMA},
        {"features_sum": MU, "features_cov_sum": SIGMA},
        {"count": 200, "mean": MU, "M2": 199 * SIGMA},
        *({"mean": MU, name: SIGMA} for name in ("scatter", "second_moment", "zca", "hessian", "P")),
        {"eigenvalues": MU, "cov": SIGMA},
        {"real_mean": MU, "fake_cov": SIGMA},
        {"real.mean": MU, "fake.cov": SIGMA},
        {"raw_mean": ROWS.sum(0), "raw_cov": ROWS.T @ ROWS},
        {"mean_sum": ROWS.sum(0), "cov_sum": ROWS.T @ ROWS},
        {"real_mean": MU, "real_cov": SIGMA, "total_mean": MU, "total_cov": SIGMA},
        {"features": ROWS},
        {f"image_{number}": MU for number in range(3000)},
    ],
    ids=lambda arrays: list(arrays)[-1],
)
def test_any_other_file_lists_its_keys_and_asks(tmp_path, arrays):
    np.savez(tmp_path / "stats.npz", **arrays)
    with pytest.raises(ValueError, match=f"keys=.* among .*'{next(iter(arrays))}'") as refusal:
        Moments.load(tmp_path / "stats.npz")
    assert len(str(refusal.value)) < 700


class Code:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("wrap", [lambda code: code, lambda code: np.array([code])])
def test_code_in_a_pt_never_runs(tmp_path, wrap):
    torch.save({"mu": MU, "sigma": SIGMA, "more": wrap(Code(tmp_path / "ran"))}, tmp_path / "stats.pt")
    with pytest.raises(ValueError, match="could run code"):
        Moments.load(tmp_path / "stats.pt")
    assert not (tmp_path / "ran").exists()


def test_a_damaged_pt_is_noticed(tmp_path):
    write_tensors(path := tmp_path / "stats.pt", {"mu": MU, "sigma": SIGMA})
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole.replace(MU.tobytes(), bytes(MU.nbytes))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole"):
            Moments.load(path)
