"""Complex Hermitian input to the matrix operators."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import strategies as st

import bures_ops

from . import cases
from .cases import gaussian


def complex_rows(seed, *shape):
    return torch.complex(gaussian(seed, *shape), gaussian(seed + 1, *shape))


def gram(rows):
    return rows.mH @ rows


def test_a_known_root(matrix_backend):
    assert matrix_backend.sqrtm(torch.tensor([[2, 1j], [-1j, 2]])).trace().item() == pytest.approx(2.732051)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.complex64, 1e-4), (torch.complex128, 1e-9)])
def test_matches_scipy(matrix_backend, dtype, bound):
    @matrix_backend.for_all(cases.seeds, st.integers(1, 12))
    def _(seed, d):
        a, b = (gram(complex_rows(seed + side, 2 * d + 2, d)).to(dtype) for side in (0, 2))
        first, second = a.cdouble().numpy(), b.cdouble().numpy()
        expected = scipy.linalg.sqrtm(first)
        for found, wanted in (
            (matrix_backend.sqrtm(a), expected),
            (matrix_backend.inv_sqrtm(a), np.linalg.inv(expected)),
        ):
            assert found.dtype == dtype
            assert torch.equal(found, found.mH)
            assert np.linalg.norm(found.numpy() - wanted) <= bound * np.linalg.norm(wanted)
        traces = np.trace(first + second).real
        distance = matrix_backend.covariance_distance(a, b)
        assert distance.dtype == dtype.to_real()
        assert (
            abs(distance.item() - traces + 2 * np.trace(scipy.linalg.sqrtm(first @ second)).real)
            <= bound / 10 * traces
        )


@pytest.mark.parametrize("name", ["sqrtm", "inv_sqrtm", "covariance_distance"])
@pytest.mark.parametrize("rank", [2, 5])
def test_gradients_follow_torchs_convention(matrix_backend, name, rank):
    others = [gram(complex_rows(2, 6, 3))] if name == "covariance_distance" else []

    def function(rows):
        return getattr(matrix_backend, name)(gram(rows), *others)

    rows = complex_rows(0, rank, 3).requires_grad_()
    assert torch.autograd.gradcheck(function, rows, fast_mode=True, check_undefined_grad=False)
    if matrix_backend.name == "cpp":
        assert torch.autograd.gradgradcheck(function, rows, fast_mode=True, check_fwd_over_rev=True)


def test_a_real_matrix_pairs_with_a_complex_one_and_a_lazy_conjugate_is_read():
    a, b = gram(complex_rows(0, 6, 3)), gram(gaussian(2, 6, 3))
    assert bures_ops.covariance_distance(a, b) == bures_ops.covariance_distance(a, b.cdouble())
    torch.testing.assert_close(bures_ops.sqrtm(a.conj()), bures_ops.sqrtm(a).conj())


def test_a_complex_symmetric_matrix_is_refused():
    with pytest.warns(RuntimeWarning, match="not symmetric"):
        assert bures_ops.sqrtm(torch.tensor([[2, 1j], [1j, 2]])).isnan().all()
