"""Two real processes, which meet through a file and talk on loopback."""

import multiprocessing
import os
import sys
import time

import numpy as np
import pytest
import torch.distributed  # noqa: F401  (once, and not in each child)

from delegate_sdk import DelegateError, FormatError, InputError, ops
from delegate_sdk.distributed import LinkError, Receiver, Sender
from delegate_sdk.distributed.halves import split
from delegate_sdk.ir import Graph, Source, TensorType, symbol
from delegate_sdk.lowering.pipeline import lower_graphs, positional_signature

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
X = np.tile(np.float32([0, 255, 3, 4]), (3, 1))  # exact in 8 bits


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    """Runs each function as a rank, and gives what each returned or raised; None if it died."""
    monkeypatch.chdir(tmp_path)
    for suffix, factor in (("", 2), ("_other", 3)):
        graph = Graph()
        with graph.deriving("first", [Source("first")]):
            x = graph.add(ops.OPS["abs"](), graph.input("x", TensorType(X.dtype, (symbol("rows"), 4))))
        graph.outputs = [graph.add(ops.OPS["mul"](), x, graph.constant(np.float32(factor)))]
        halves = split(graph, positional_signature(graph), {"first": {"first"}}, 8)
        for name, half in zip(("sender", "receiver"), halves, strict=True):
            lower_graphs({"forward": half}, {}, [], False).save(f"{name}{suffix}.dlg")

    def main(rank, function, pipe):
        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
        )
        try:
            pipe.send(function(rendezvous=(tmp_path / "meeting").as_uri(), timeout=60))
        except BaseException as error:
            pipe.send(error)

    def run(*functions, wait_for=2):
        context, children = multiprocessing.get_context("fork"), []
        try:
            for rank, function in enumerate(functions):
                ours, theirs = context.Pipe(duplex=False)
                children.append((context.Process(target=main, args=(rank, function, theirs)), ours))
                children[-1][0].start()
                theirs.close()
            assert all(pipe.poll(90) for _, pipe in children[:wait_for]), "a rank hangs"
            return [pipe.recv() for _, pipe in children[:wait_for]]
        finally:
            for child, _ in children:
                child.kill()
                child.join()

    return run


def sending(**link):
    with Sender("sender.dlg", **link) as sender:
        return sender.send(X)


def receiving(**link):
    with Receiver("receiver.dlg", **link) as receiver:
        return receiver.receive()


def assert_link_error(outcome, message):
    assert isinstance(outcome, LinkError) and message in str(outcome), outcome


def test_calls_pair_up_even_when_one_fails(ranks):
    def send(**link):
        with Sender("sender.dlg", **link) as sender:
            sizes = [sender.send(X), sender.send(X[:0])]
            with pytest.raises(InputError):
                sender.send(X.astype(int))
            return [*sizes, sender.send(X[:1] + 1)]

    def receive(**link):
        with Receiver("receiver.dlg", **link) as receiver:
            results = [receiver.receive(), receiver.receive()]
            with pytest.raises(LinkError, match=r"sender failed on this call.*float32"):
                receiver.receive()
            return [result.tolist() for (result,) in (*results, receiver.receive())]

    assert ranks(send, receive) == [[24 + 3 * 12, 24, 24 + 12], [(2 * X).tolist(), [], (2 * X[:1] + 2).tolist()]]


def test_halves_of_different_models(ranks):
    for outcome in ranks(sending, lambda **link: Receiver("receiver_other.dlg", **link)):
        assert_link_error(outcome, "different model")


def test_two_senders(ranks):
    for outcome in ranks(sending, sending):
        assert_link_error(outcome, "is a sender too")


@pytest.mark.parametrize(("survivor", "kind", "path"), [(receiving, Sender, "sender"), (sending, Receiver, "receiver")])
def test_a_dead_peer(ranks, survivor, kind, path):
    (outcome,) = ranks(survivor, lambda **link: (kind(f"{path}.dlg", **link), os._exit(1)), wait_for=1)
    assert_link_error(outcome, "rank 1 has gone")


@pytest.mark.parametrize(("first", "second"), [(Receiver, Sender), (Sender, Receiver)])
def test_a_silent_peer(ranks, first, second):
    def impatient(**link):
        half = first(f"{first.__name__.lower()}.dlg", **link)
        half._link._timeout = 0.2  # only now, so that a slow start cannot be what times out
        call = half.receive if first is Receiver else lambda: half.send(X)
        with pytest.raises(LinkError, match=r"did not answer within 0\.2 s"):
            call()
        call()

    (outcome,) = ranks(
        impatient, lambda **link: (second(f"{second.__name__.lower()}.dlg", **link), time.sleep(99)), wait_for=1
    )
    assert_link_error(outcome, "broke in an earlier call")


def test_a_peer_that_never_starts(ranks):
    (outcome,) = ranks(lambda rendezvous, timeout: receiving(rendezvous=rendezvous, timeout=1), wait_for=1)
    assert_link_error(outcome, "did not meet")


def test_mistakes_before_any_connection(ranks, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(FormatError, match="is not a sender"):
        Sender("receiver.dlg")
    with pytest.raises(FormatError, match="is not a receiver"):
        Receiver("sender.dlg")
    with pytest.raises(DelegateError, match="positive number"):
        Sender("sender.dlg", timeout=0)
    with pytest.raises(LinkError, match="start with torchrun"):
        Sender("sender.dlg")
