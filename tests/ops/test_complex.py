"""Complex tensors and Fourier transforms, against eager PyTorch."""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, check, module, reload
from support.model_cases import all_ops
from support.runners import agrees, c_session, in_both_runtimes, lowered_for
from torch import fft, nn, randn
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk.hooks.plugins import find_plugin


def crandn(*shape, dtype=torch.complex64):
    return randn(shape, dtype=dtype)


FUNCTIONS = """abs angle sgn reciprocal exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid sin cos tan sinh cosh
    tanh asin acos atan asinh acosh atanh square neg isnan isinf isfinite conj_physical real imag"""


def functions():
    net = module(lambda m, z: [getattr(torch, name)(z) for name in FUNCTIONS.split()])
    cuts = torch.tensor([2 + 0j, complex(-2, -0.0), -2 + 0j, 2j, complex(-0.0, -2), 1e-6 + 1e-6j, -30 + 1j, 30 + 1j])
    return net, [(crandn(8),), (cuts,)]


def arithmetic():
    def forward(m, z, w, x, n):
        mixed = z * w, z * x, x * 2j, 1j - z, z + x, n * z, z / w, x / z, z / x, z / (1 + 2j), z.add(w, alpha=2j)
        powers = z**2, z**-0.5, z**w, 2**z, z ** (1 + 1j), z**0, (z * 0) ** 2.5
        made = torch.polar(x.abs(), x), torch.complex(x, x[:1]), torch.full_like(z, 1j), torch.ones_like(z)
        casts = z.to(torch.complex128), x.to(z.dtype), z.double(), (z * n).bool(), torch.zeros_like(z, dtype=x.dtype)
        return mixed, powers, made, casts, z == w, z != z[0], x == 1j, torch.where(x > 0, z, 2), torch.lerp(z, w, 0.3)

    return module(forward), [(crandn(2, 3), crandn(3), randn(3), torch.arange(3))]


def moves():
    def forward(m, z, x, i):
        views = z.mT, z.mH, z.conj().imag, z.flatten(), z[1], z[:, 1:], z[i], z[:, i], z[..., None], z[0].expand(2, -1)
        joins = torch.cat([z, x]), torch.stack([z, z.conj()], -1), *z.chunk(2, 1), z.flip(-1), z.roll(1, 1), z.tril()
        pads = F.pad(z, (1, 2)), F.pad(z, (1, 1), value=2), F.pad(z, (2, 1), mode="reflect"), z.repeat(2, 1)
        picks = z.gather(1, i[None]), z.diagonal(), z.masked_fill(x > 0, 1j), z[x > 0], z.nonzero(), z.view(x.dtype)
        return views, joins, pads, picks, x.view(z.dtype), z.index_add(0, i, z[:2]), torch.view_as_real(z)

    return module(forward), [(crandn(3, 4), randn(3, 4), torch.tensor([2, 0])) for _ in range(2)]


def sums_and_products():
    def forward(m, z, w):
        sums = z.sum(), z.mean(-1), z.cumsum(0), z.prod(1), z.var(0), z.std(), z.norm(), z.any(), (z @ w).trace()
        products = z @ w, z.conj() @ w[:, 0], torch.einsum("ij,jk->ki", z, w), torch.vdot(z[0], z[1]), z[0].outer(z[1])
        return sums, products, m.linear(z), m.conv(z)

    layers = {"linear": nn.Linear(4, 5, dtype=torch.complex64), "conv": nn.Conv1d(3, 2, 2, dtype=torch.complex64)}
    return module(forward, **layers), [(crandn(3, 4), crandn(4, 3))]


def writes_and_state():
    def forward(m, z):
        y = z * m.turn
        y[0] = 1j
        y.real.mul_(2)
        y.imag[1] += 1
        m.total.mul_(0.5j).add_(y)
        return y, m.total.abs()

    return module(forward, total=crandn(3), turn=crandn(3).conj()), [(crandn(3),), (crandn(3),)]


def bodies():
    def forward(m, z):
        chosen = torch.cond(z.real.sum() > 0, lambda z: z * m.turn, lambda z: z.conj() + 1, (z,))
        (grown,) = while_loop(lambda z: z.abs().sum() < 50, lambda z: (z * (1 + 1j),), (z,))
        return chosen, grown, scan(lambda h, row: (h * m.turn + row, h + 1j), z[0].clone(), z)

    z = crandn(4, 3)
    return module(forward, turn=crandn(3)), [(z,), (-z,)]


def transforms():
    def forward(m, x, z):
        real = [f(x, n, dim, norm) for f in (fft.rfft, fft.ihfft, fft.fft) for n, dim, norm in m.options]
        paired = [f(z, n, dim, norm) for f in (fft.ifft, fft.irfft, fft.hfft) for n, dim, norm in m.options]
        several = fft.rfft2(x, (4, 7)), fft.ihfftn(x), fft.irfftn(z, (3, 5), (2, 0)), fft.hfft2(z), fft.fftn(z, (-1, 3))
        return real, paired, several, fft.fftshift(z), fft.fftfreq(5, 0.1), fft.rfftfreq(6), fft.fft(x.long())

    options = [(None, -1, None), (7, 0, "ortho"), (4, 1, "forward")]
    return module(forward, options=options), [(randn(3, 5, 6), crandn(3, 5, 6))]


def any_length():
    def forward(m, x):
        spectrum = fft.rfft(x, 2 * x.shape[1], norm="ortho")
        return (
            fft.irfft(spectrum * spectrum.conj())[:, 1:],
            fft.fft(x, 8),
            fft.ifft(x),
            fft.irfft(fft.rfft(x), x.shape[1]),
        )

    return module(forward), [(randn(2, n),) for n in (12, 9, 97)], ({1: Dim.DYNAMIC},)


def spectrograms():
    def forward(m, x):
        window = torch.hann_window(12)
        z = torch.stft(x, 16, 4, 12, window, return_complex=True)
        plain = torch.stft(x[0], 8, window=torch.hamming_window(8), center=False, onesided=False, return_complex=True)
        back = torch.istft(z * 1j, 16, 4, 12, window), torch.istft(z, 16, 4, 12, window, normalized=True, length=30)
        return z, plain, back, torch.blackman_window(5, False), torch.bartlett_window(4), torch.hann_window(1)

    return module(forward), [(randn(2, n),) for n in (64, 45)], ({1: Dim.AUTO},)


@in_both_runtimes
@pytest.mark.parametrize(
    "build",
    [functions, arithmetic, moves, sums_and_products, writes_and_state, bodies, transforms, any_length, spectrograms],
)
def test_agrees_with_pytorch(build, runner):
    agrees(build, runner)


def test_complex128_keeps_its_precision():
    net = module(lambda m, z: (fft.ifft(z.exp() / z), z.sqrt() * (0.1 + 0.3j), z.angle()))
    check(net, crandn(7, dtype=torch.complex128), rtol=1e-13, atol=1e-14)


def test_sizes_and_quotients_do_not_overflow():
    z = torch.tensor([2e38 + 2e38j, 3e-30 - 4e-30j, 1e30 + 1j])
    net, w = module(lambda m, z, w: (z.abs(), z / w, z.sqrt(), z.log())), z.conj().resolve_conj() / 2
    results = reload(delegate_sdk.lower(export(net, (z, w)))).run(z, w)
    for ours, exact in zip(results, net(z.cdouble(), w.cdouble()), strict=True):
        np.testing.assert_allclose(ours, exact, 1e-6)


def test_istft_raises_where_the_windows_leave_a_gap():
    net = module(lambda m, z, window: torch.istft(z, 8, 4, window=window))
    session = reload(check(net, crandn(5, 6), torch.ones(8)))
    with pytest.raises(delegate_sdk.InputError, match="windows overlap"):
        session.run(crandn(5, 6), torch.eye(8)[0])


def test_a_large_complex_layer_has_constant_weights():
    program = check(nn.Sequential(nn.Linear(256, 128, dtype=torch.complex64)), crandn(2, 256))
    assert "linear" in all_ops(program) and "matmul" not in all_ops(program)


@in_both_runtimes
def test_a_changed_input_reaches_the_caller(runner):
    z = crandn(2, 3)
    program = lowered_for(runner, export(module(lambda m, z: z.mul_(1j).abs()), (z.clone(),)))
    given = z.numpy().copy()
    with c_session(program) if runner == "c" else reload(program) as session:
        session.run(given)
    assert_close(given, z * 1j)


def test_inputs_of_any_layout_and_no_other_dtype():
    net, z = module(lambda m, z, s: z * s), crandn(3, 3)
    session = reload(check(net, z, crandn(), more=[(z.mH, crandn()), (z[:1].expand(3, 3), crandn())]))
    assert_close(session.run(z, 2j), z * 2j)
    with pytest.raises(delegate_sdk.InputError, match="must be complex64, and got float32"):
        session.run(z.real, 2j)


def test_delegate_run_reads_and_writes_complex_files_and_takes_a_seed(tmp_path):
    z, library = crandn(2, 3), find_plugin("xnnpack_like").backend.library
    program = lowered_for("c", export(module(lambda m, z: z * 1j + torch.rand(3)), (z,)))
    program.save(tmp_path / "model.dlg")
    np.save(tmp_path / "z.npy", np.asfortranarray(z))
    command = [Path(sysconfig.get_path("scripts")) / "delegate-run", "--backend", library, "--seed", "9"]
    subprocess.run([*command, "model.dlg", "z.npy", "--output", "y"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y0.npy"), reload(program, seed=9).run(z), strict=True)


def test_torch_compile():
    def forward(x, z):
        y = fft.rfft(x) * z.conj()
        return y, y.imag, y.conj(), fft.irfft(y)

    from delegate_sdk.tools.torch_compile import backend

    args = randn(2, 6), crandn(4)
    torch.testing.assert_close(torch.compile(forward, backend=backend, options={"backends": []})(*args), forward(*args))
