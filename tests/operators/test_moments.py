import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bures_ops import Moments

from .cases import F32, gaussian


def assert_describes(moments, rows, offset=0.0):
    assert moments.count == len(rows)
    torch.testing.assert_close(moments.mean, rows.double().mean(0) + offset, rtol=1e-14, atol=1e-14)
    torch.testing.assert_close(moments.covariance, rows.double().mT.cov(), rtol=1e-12, atol=1e-12)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 200), max_size=8), st.sampled_from([0.0, 1e12]), st.booleans())
def test_chunking_merging_and_a_large_offset_change_nothing(cuts, offset, by_merging):
    rows = (64 * gaussian(0, 200, 6)).round() / 64  # exact under the offset
    moments = Moments()
    for chunk in (rows + offset).tensor_split(sorted(cuts)):
        moments.merge(Moments().update(chunk)) if by_merging else moments.update(chunk)
    assert_describes(moments, rows, offset)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, F32])
def test_accumulates_a_long_batch_in_float64_without_a_graph(dtype):
    rows = gaussian(0, 9000, 3, dtype=dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        moments = Moments().update(rows)
    assert_describes(moments, rows.detach())
    assert not moments.covariance.requires_grad


def test_shares_no_memory_with_batches_results_or_other_moments():
    rows = gaussian(0, 20, 4)
    buffer = rows[:10].clone()
    first = Moments().update(buffer)
    Moments().merge(first).update(rows[10:])
    for tensor in (buffer, first.mean, first.covariance):
        tensor.zero_()
    assert_describes(first, rows[:10])


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (torch.ones(4), ValueError, "must have shape"),
        (torch.ones(2, 5), ValueError, "5 features, but these Moments have 4"),
        (torch.ones(2, 4, dtype=torch.uint8), TypeError, "must have dtype"),
        (np.ones((2, 4)), TypeError, "must be a tensor"),
        (torch.cat([torch.ones(5000, 4), torch.full((1, 4), torch.nan)]), ValueError, "NaN"),
        (torch.full((1, 4), torch.inf), ValueError, "infinite"),
    ],
)
def test_a_refused_batch_loses_nothing(batch, error, message):
    rows = gaussian(0, 10, 4)
    moments = Moments().update(rows)
    with pytest.raises(error, match=message):
        moments.update(batch)
    assert_describes(moments, rows)


def test_saved_statistics_can_grow_and_pytorch_fid_reads_them(tmp_path):
    rows, path = gaussian(0, 30, 4), tmp_path / "real.npz"
    Moments().update(rows[:20]).save(path)
    assert_describes(Moments.load(path).update(rows[20:]), rows)
    pytorch_fid = pytest.importorskip("pytorch_fid.fid_score")
    mu, sigma = pytorch_fid.compute_statistics_of_path(str(path), None, 1, 4, "cpu")
    np.testing.assert_allclose(mu, rows[:20].mean(0))
    np.testing.assert_allclose(sigma, rows[:20].mT.cov())
    assert list(tmp_path.iterdir()) == [path]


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
        (
            {"mean": np.zeros(2), "cov": np.eye(2)},
            "needs the arrays 'mu' and 'sigma', and has .'mean', 'cov'.",
        ),
        ({"mu": np.zeros(2), "sigma": np.eye(3)}, "must have shape"),
        ({"mu": np.array([0, np.nan]), "sigma": np.eye(2)}, "'mu' must hold finite real numbers"),
        ({"mu": np.zeros(2), "sigma": np.eye(2) * 1j}, "'sigma' must hold finite real numbers"),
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
