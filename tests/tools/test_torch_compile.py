import copy

import pytest
import torch
from support.helpers import module

import delegate_sdk


@pytest.fixture(autouse=True)
def lowerings(delegate, monkeypatch):
    """The programs lowered so far."""
    torch._dynamo.reset()
    programs, lower = [], delegate_sdk.lower
    monkeypatch.setattr(delegate_sdk, "lower", lambda *args: programs.append(lower(*args)) or programs[-1])
    with torch.no_grad():
        yield programs


def compiled(net, dynamic=None, **options):
    return torch.compile(net, backend="delegate", dynamic=dynamic, options={"backends": ["toy"], **options})


def test_weights_are_constants_and_never_stale(lowerings):
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.ReLU()).eval()
    fast, x, shared = compiled(net, strict=True), torch.randn(1, 2, 4, 4), net[0].bias.detach().numpy()
    changes = [
        lambda: None,
        lambda: net[1].running_mean.sub_(1),
        lambda: net[0].weight.data.mul_(2),  # PyTorch's version counter sees neither this nor the next
        lambda: shared.fill(3),
        lambda: setattr(net[0], "weight", torch.nn.Parameter(torch.randn(3, 2, 1, 1))),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            torch.testing.assert_close(fast(x), net(x))
        assert len(lowerings) == count
    (step,) = lowerings[-1].describe()["steps"]
    assert (step["backend"], step["ops"], len(step["inputs"])) == ("toy", ["conv", "relu"], 1)


@pytest.mark.parametrize(
    "norm", [torch.nn.BatchNorm1d(3), torch.nn.InstanceNorm1d(3, track_running_stats=True)], ids=str
)
def test_version_checks_see_statistics_that_a_training_call_changed(lowerings, norm):
    fast, x = compiled(norm.eval(), check_weights="version"), torch.randn(4, 3, 5) + 10
    fast(x)
    norm.train()(x)
    norm.eval()
    for _ in range(2):
        torch.testing.assert_close(fast(x), norm(x))
    assert len(lowerings) == 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_version_checks_see_a_fused_optimizers_step(lowerings, kind):
    net, x = torch.nn.Linear(3, 2, bias=False), torch.randn(2, 3)
    fast, optimizer = compiled(net, check_weights="version"), kind(net.parameters(), 0.5, fused=True)
    fast(x)
    optimizer.step()  # with no gradient, it changes nothing
    fast(x)
    net.weight.grad = torch.ones(2, 3)
    optimizer.step()
    torch.testing.assert_close(fast(x), net(x))
    assert len(lowerings) == 2


def test_instances_keep_their_own_weights_and_restless_ones_become_inputs(lowerings):
    nets, x = [torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)], torch.randn(2, 3)
    fast = compiled(lambda net, x: net(x), check_weights="version")
    for net in nets * 2:
        torch.testing.assert_close(fast(net, x), net(x))
    assert len(lowerings) == 2
    with pytest.warns(RuntimeWarning, match="become inputs"):
        for _ in range(6):
            nets[0].bias.add_(1)
            torch.testing.assert_close(fast(nets[0], x), nets[0](x))
    assert len(lowerings) == 5


def test_dynamic_shapes_share_one_lowering(lowerings):
    net = module(lambda self, x: (self.fc(x).flatten() * x.shape[0], x.shape[0] + 1), fc=torch.nn.Linear(4, 3))
    fast = compiled(net, dynamic=True)
    for batch in (2, 5, 9):
        x = torch.randn(batch, 4)
        torch.testing.assert_close(fast(x), net(x))
    assert len(lowerings) == 1


def test_python_numbers_that_vary_are_not_baked_in_wrongly():
    def function(x, count, gain):
        return (x[:count] * gain).sum(0)

    fast, x = compiled(function, dynamic=True), torch.randn(6, 3)
    for count, gain in [(2, 0.5), (3, 0.5), (3, 1.5)]:
        torch.testing.assert_close(fast(x, count, gain), function(x, count, gain))


@pytest.mark.parametrize("dynamic", [False, True])
def test_mutation_aliasing_and_strides_are_pytorchs(lowerings, dynamic):
    def forward(self, x):
        self.seen.add_(1)
        x.mul_(self.seen)
        y = x.t() + 1
        return x[1:, 1:], y, y[1:], y.sum()

    net = module(forward, seen=torch.ones(()))
    twin, fast = copy.deepcopy(net), compiled(net, dynamic)
    for _ in range(2):
        ours = torch.randn(3, 4)
        theirs = ours.clone()
        got, want = fast(ours), twin(theirs)
        for results in (got, want):
            results[0].add_(10)
            results[2].zero_()
        torch.testing.assert_close((got, ours, net.seen), (want, theirs, twin.seen), check_stride=True)
    assert len(lowerings) == 1


def test_inference_works_with_gradients_on_and_backward_is_refused():
    net, x = torch.nn.Linear(3, 2).bfloat16(), torch.randn(2, 3).bfloat16()
    fast = compiled(net)
    with torch.inference_mode():
        torch.testing.assert_close(fast(x), net(x))
    with torch.enable_grad():
        result = fast(x)
        torch.testing.assert_close(result, net(x))
        with pytest.raises(delegate_sdk.UnsupportedError, match="inference"):
            result.sum().backward()
        with pytest.raises(Exception, match="no_grad"):
            compiled(lambda y: y.mul_(2))(result)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "toy"}, "no option 'backend'"),
        ({"backends": ["toi"]}, "did you mean toy"),
        ({"strict": True}, "tanh"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(Exception, match=words):
        compiled(lambda x: x.tanh(), **options)(torch.ones(2))
