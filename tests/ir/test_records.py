"""The hooks' answers behave as the frozen dataclasses that plugins take them for."""

import dataclasses
import inspect
import pickle

import pytest

from delegate_sdk.hooks import Backend, Claim, Decline, Limits, Payload, Tolerance


def test_records_compare_hash_print_and_copy_by_their_fields():
    limits = Limits(max_nodes=3)
    assert limits == pickle.loads(pickle.dumps(limits)) == dataclasses.replace(Limits(), max_nodes=3)
    assert len({limits, Limits(max_nodes=3), Limits(), Tolerance()}) == 3
    assert repr(Decline("why")) == "Decline(reason='why')"
    assert dataclasses.asdict(Claim((), "kind")) == {"nodes": (), "kind": "kind"}
    assert Payload().blobs is not Payload().blobs
    assert str(inspect.signature(Payload)) == "(data=b'', *, blobs={}, target='', keep_graph=True)"


def test_records_cannot_change():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Limits().max_nodes = 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Backend(), "missing a required argument: 'name'"),
        (lambda: Backend("a", name="b"), "multiple values for argument 'name'"),
        (lambda: Limits(3), "too many positional"),
        (lambda: Limits(nodes=3), "unexpected keyword argument 'nodes'"),
    ],
)
def test_wrong_arguments_are_named(make, message):
    with pytest.raises(TypeError, match=message):
        make()
