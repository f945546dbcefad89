"""Two real processes, which meet through a file or at a store, and talk on loopback."""

import inspect
import multiprocessing
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch.distributed as dist
from support.ctrl_c import ctrl_c_after
from support.interrupted_start import ctrl_c_in_thread_start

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
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for suffix, factor in (("", 2), ("_other", 3)):
        graph = Graph()
        with graph.deriving("first", [Source("first")]):
            x = graph.add(ops.OPS["abs"](), graph.input("x", TensorType(X.dtype, (symbol("rows"), 4))))
        graph.outputs = [graph.add(ops.OPS["mul"](), x, graph.constant(np.float32(factor)))]
        halves = split(graph, positional_signature(graph), {"first": {"first"}}, 8)
        for name, half in zip(("sender", "receiver"), halves, strict=True):
            lower_graphs({"forward": half}, {}, [], False).save(f"{name}{suffix}.dlg")

    def main(rank, function, pipe):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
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


def serve_store(port=0):
    """torch's own would listen on every interface. A later one on this port, in this process, shares its socket."""
    listener = socket.create_server(("127.0.0.1", port))
    port, how = listener.getsockname()[1], {"wait_for_workers": False, "multi_tenant": True}
    return dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), **how)


@pytest.fixture
def port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number = listener.getsockname()[1]
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(number))
    return number


@pytest.fixture
def agent(port, monkeypatch):
    """What torchrun gives its ranks for `env://`: a store that outlives them."""
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    return serve_store(port)


def in_rounds(call, delays):
    def rank(**_):
        return [(time.sleep(delay), call(timeout=20))[1] for delay in delays]

    return rank


def assert_all_arrived(outcomes, rounds):
    assert outcomes[0] == [24 + 3 * 12] * rounds, outcomes
    assert [result.tolist() for (result,) in outcomes[1]] == [(2 * X).tolist()] * rounds


def test_ranks_meet_again_when_either_is_late(ranks, agent):
    assert_all_arrived(ranks(in_rounds(sending, [0, 0.5, 0]), in_rounds(receiving, [0, 0, 0.5])), 3)


def test_ranks_meet_again_when_rank_0_is_late_to_close_its_own_store(ranks, port):
    def hosting(**link):
        store = serve_store(port)
        with Sender("sender.dlg", **link) as sender:
            del store
            return sender.send(X), time.sleep(0.5)

    assert_all_arrived(ranks(in_rounds(lambda **link: hosting(**link)[0], [0, 0.2]), in_rounds(receiving, [0, 0])), 2)


def test_a_rank_may_try_again_after_the_other_did_not_come(ranks, agent):
    def twice(**_):
        with pytest.raises(LinkError, match="did not meet"):
            sending(timeout=0.2)
        dist.TCPStore("127.0.0.1", agent.port).set("gave up", "")
        return in_rounds(sending, [0.5])()

    def late(**_):
        dist.TCPStore("127.0.0.1", agent.port).wait(["gave up"])
        return in_rounds(receiving, [0])()

    assert_all_arrived(ranks(twice, late), 1)


def test_one_rank_may_start_the_group_itself(ranks, agent):
    def own(**link):
        dist.init_process_group("gloo")
        return receiving(**link)

    assert_all_arrived(ranks(in_rounds(sending, [0]), in_rounds(own, [0])), 1)


def test_ranks_meet_after_a_group_of_their_own(ranks, agent):
    def after_own(call, delay):
        def rank(**_):
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()
            return in_rounds(call, [delay])()

        return rank

    assert_all_arrived(ranks(after_own(sending, 0.5), after_own(receiving, 0)), 1)


RESTARTED = """
import os, time, numpy as np
from delegate_sdk.distributed import Receiver, Sender
rank, restart = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for turn in range(2):
    time.sleep(restart * (rank == turn))
    with (Receiver if rank else Sender)("receiver.dlg" if rank else "sender.dlg", timeout=60) as half:
        if not restart:
            os._exit(1)
        print(half.receive()[0].max(), flush=True) if rank else half.send(np.float32([[0, 255, 3, 4]]))
"""


def test_torchrun_restarts_the_ranks(ranks, port, tmp_path):
    (tmp_path / "rank.py").write_text(RESTARTED)
    torchrun = (
        f"import os, socket, torch.distributed as dist\n{inspect.getsource(serve_store)}\nstore = serve_store({port})\n"
    )
    torchrun += "from torch.distributed.run import main; main()"
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-c", torchrun, *flags, "rank.py"], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, [line for line in done.stdout.split("\n") if "510" in line]) == (0, ["510.0"] * 2), (
        done.stderr
    )


@pytest.mark.parametrize("missing", ["store", "rank"])
def test_the_time_to_meet_is_not_spent_twice(ranks, port, missing, request, monkeypatch):
    """torch waits for a store, or for a rank, more than once, so it is only called when they are there."""
    if missing == "rank":
        request.getfixturevalue("agent")
    monkeypatch.setattr(dist, "init_process_group" if missing == "rank" else "rendezvous", lambda *_, **__: 1 / 0)
    assert_link_error(ranks(lambda **_: None, lambda **_: receiving(timeout=0.3))[1], "did not meet")


@pytest.mark.parametrize(("first", "second"), [(Receiver, Sender), (Sender, Receiver)])
def test_ctrl_c_ends_a_wait_and_the_link(ranks, first, second):
    def impatient(rendezvous, timeout):
        with first(f"{first.__name__.lower()}.dlg", rendezvous=rendezvous, timeout=1000) as half:
            call = half.receive if first is Receiver else lambda: half.send(X)
            with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
                call()
            call()

    (outcome,) = ranks(
        impatient, lambda **link: (second(f"{second.__name__.lower()}.dlg", **link), time.sleep(999)), wait_for=1
    )
    assert_link_error(outcome, "broke in an earlier call")


def test_ctrl_c_as_a_wait_begins_is_not_taken_for_a_dead_peer(ranks):
    def impatient(**link):
        with Receiver("receiver.dlg", **link) as receiver, ctrl_c_in_thread_start():
            receiver.receive()

    (outcome,) = ranks(impatient, lambda **link: (Sender("sender.dlg", **link), time.sleep(999)), wait_for=1)
    assert isinstance(outcome, KeyboardInterrupt), outcome


def test_ctrl_c_ends_the_wait_for_a_rank_to_start(ranks, agent):
    def impatient(**_):
        with ctrl_c_after(0.3):
            receiving(timeout=1000)

    (outcome,) = ranks(impatient, wait_for=1)
    assert isinstance(outcome, KeyboardInterrupt)
