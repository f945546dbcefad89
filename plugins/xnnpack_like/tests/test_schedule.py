"""The schedule's reader, held to what the schema's generated code writes."""

import flatbuffers
import pytest
from delegate_xnnpack_like import schedule
from delegate_xnnpack_like.schedule_generated import ScheduleT
from small_graphs import chain, floats

from delegate_sdk import FormatError, ops
from delegate_sdk.hooks import Payload

GRAPH = chain(floats(2), ops.OPS["tanh"](), ops.OPS["exp"]())


def written(version=1, winograd=True, rules=("tanh", "exp"), defaults=False):
    builder = flatbuffers.Builder(0)
    builder.ForceDefaults(defaults)
    builder.Finish(ScheduleT(version, winograd, rules).Pack(builder), b"XNNL")
    return bytes(builder.Output())


@pytest.mark.parametrize("defaults", [False, True])
@pytest.mark.parametrize("winograd", [False, True])
def test_fields_are_read_whether_or_not_defaults_are_stored(winograd, defaults):
    assert schedule.read(GRAPH, Payload(written(winograd=winograd, defaults=defaults))).winograd is winograd


@pytest.mark.parametrize("rules", [None, [], ["tanh"], ["exp", "tanh"], ["tanh", "exp", "exp"]])
def test_other_rules_are_refused(rules):
    with pytest.raises(FormatError, match="schedule does not match"):
        schedule.read(GRAPH, Payload(written(rules=rules)))


def test_a_newer_schedule_asks_for_an_upgrade():
    with pytest.raises(FormatError, match="schedule version 2; upgrade"):
        schedule.read(GRAPH, Payload(written(version=2)))


def test_a_schedule_cut_off_anywhere_is_refused():
    data = written()
    for size in range(len(data.rstrip(b"\0"))):
        with pytest.raises(FormatError, match="schedule does not match"):
            schedule.read(GRAPH, Payload(data[:size]))
