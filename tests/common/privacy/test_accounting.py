import dp_accounting
import pytest

from patchid_common.privacy.accounting import compute_epsilon, compute_mu_squared


@pytest.mark.parametrize("epsilon", [0.01, 0.5, 4, 100, 1000])
@pytest.mark.parametrize("delta", [1e-12, 1e-5, 1e-3])
def test_accounting_matches_dp_accounting(epsilon, delta):
    expected = dp_accounting.get_sigma_gaussian(epsilon, delta) ** -2
    assert compute_mu_squared(epsilon, delta) == pytest.approx(expected, rel=1e-9)
    assert compute_epsilon(expected, delta) == pytest.approx(epsilon, rel=1e-9)
