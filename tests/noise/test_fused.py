import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import noisytorch as nt
from noisytorch.noise.draws import draw_key
from noisytorch.sources.site.fused import plain_noise
from tests.models import ALL_FOUR, EACH_KIND, seeded
from tests.statistics import assert_mean

REDUNDANCIES = [nt.Redundancy(), nt.Redundancy(copies=3, ghosts=2, pilots=4, pilot_level=0.3)]


@pytest.mark.parametrize("noise", EACH_KIND)
@given(
    rows=st.integers(1, 40),
    width=st.sampled_from([1, 3, 10, 200, 1023, 1024, 2500]),
    signal_range=st.sampled_from([None, nt.Range(1.5), nt.Range(1.5, 4), nt.Range(1.5, 1)]),
    redundancy=st.sampled_from(REDUNDANCIES),
)
def test_the_kernel_equals_the_plain_form(noise, rows, width, signal_range, redundancy):
    site = nt.NeuronNoise(noise)
    site.range, site.redundancy = signal_range, redundancy
    x = seeded(torch.randn, rows, width, dtype=torch.float64, requires_grad=True)
    grad = torch.randn_like(x)
    fused, plain = seeded(site, x), plain_noise(x, site.response, seeded(draw_key), 1)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (fused, plain)))


def test_float32_float64_and_any_thread_count_give_the_same_noise():
    site, x = nt.NeuronNoise(ALL_FOUR), torch.randn(701, 1001, requires_grad=True)
    one = seeded(site, x)
    one_grad = torch.autograd.grad(one.sum(), x)[0]
    torch.set_num_threads(3)
    three = seeded(site, x)
    assert torch.equal(one, three)
    assert torch.equal(one_grad, torch.autograd.grad(three.sum(), x)[0])
    torch.testing.assert_close(one, seeded(site, x.double()).float())


@pytest.mark.parametrize("noise", EACH_KIND)
def test_gradients_pass_gradcheck_also_at_zero(noise):
    site = nt.NeuronNoise(noise)
    x = torch.tensor([[0.0, 0.7, -1.3], [2.0, 0.0, 0.1]], dtype=torch.float64, requires_grad=True)
    options = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(lambda x: seeded(site, x), x, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(lambda x: seeded(site, x) ** 2, x, **options)


def test_the_gradient_of_the_mean_square_is_unbiased():
    x = torch.full((200_000, 1), 0.8, requires_grad=True)
    nt.NeuronNoise(ALL_FOUR)(x).square().sum().backward()
    assert_mean(x.grad, 2 * 0.8 * (1 + 0.2**2) * (1 + 0.25**2))


def test_training_stores_no_noise():
    x, saved = torch.randn(64, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        nt.NeuronNoise(ALL_FOUR)(x)
    assert [t.data_ptr() for t in saved if t.numel() > 16] == [x.data_ptr()]


@pytest.mark.parametrize("noise", EACH_KIND)
def test_the_output_is_no_view_and_may_be_edited(noise):
    x = torch.randn(4, 5, requires_grad=True)
    y = nt.NeuronNoise(noise)(x)
    assert y._base is None
    y.relu_().sum().backward()
    assert torch.equal(x.grad == 0, y == 0)


def test_nan_stays_nan_and_si_units_do_not_underflow():
    site = nt.NeuronNoise(nt.Noise(additive=0.1, multiplicative=0.2))
    tiny = nt.NeuronNoise(nt.Noise(additive=0.1e-24, multiplicative=0.2))
    x = torch.randn(100)
    torch.testing.assert_close(seeded(tiny, x * 1e-24) * 1e24, seeded(site, x))
    site.range = nt.Range(1.0, 8)
    assert site(torch.tensor([torch.nan])).isnan().all()
