import pytest
from support.small_graphs import F16, chain, coded, floats, names

from delegate_sdk import GraphError, ops
from delegate_sdk.ir import Decline
from delegate_sdk.passes import EXACT_RULES, rewrite, rule

RELU, NEG = ops.OPS["relu"](), ops.OPS["neg"]()


@rule("neg")
def cancel_negations(graph, node):
    inner = node.inputs[0].made_by("neg")
    return inner.inputs[0] if inner and graph.sole_user(inner.output) else None


def test_rules_run_until_none_fires_and_dead_nodes_go():
    graph = chain(floats(2), NEG, NEG, NEG, RELU)
    graph.add(RELU, graph.inputs[0])
    assert rewrite(graph, [cancel_negations]) and names(graph) == ["neg", "relu"]
    assert not rewrite(graph, [cancel_negations])


def test_a_node_is_tried_again_when_its_operand_loses_its_other_user():
    graph = chain(floats(2), NEG, NEG)
    graph.outputs = [*graph.outputs, graph.add(RELU, graph.nodes[0].output)]
    rewrite(graph, [cancel_negations, rule("relu")(lambda graph, node: graph.inputs[0])])
    assert names(graph) == []


def test_a_rule_that_declines_leaves_nothing_behind():
    @rule()
    def hesitate(graph, node):
        graph.add(NEG, node.inputs[0])
        return Decline("no")

    graph = chain(floats(2), RELU)
    assert not rewrite(graph, [hesitate]) and names(graph) == ["relu"] and len(graph.inputs[0].users) == 1


def test_a_replacement_of_another_type_names_the_rule():
    @rule("relu")
    def narrow(graph, node):
        return graph.add(ops.Convert(F16), node.inputs[0])

    with pytest.raises(GraphError, match="the rule narrow replaced relu"):
        rewrite(chain(floats(2), RELU), [narrow])


def test_a_rule_that_never_settles_is_named():
    @rule("relu")
    def again(graph, node):
        return graph.add(RELU, node.inputs[0])

    with pytest.raises(GraphError, match="again still fires"):
        rewrite(chain(floats(2), RELU), [again])


def test_the_core_rules_look_at_each_node_a_bounded_number_of_times():
    block = [ops.Reshape((2, 3)), ops.Convert(F16), ops.Permute((1, 0)), RELU, ops.Permute((1, 0)), ops.Reshape((6,))]
    block += [(ops.Quantize(), coded(0.1)), ops.Dequantize()]
    visits = []
    for repeats in (20, 80):
        seen = []
        rewrite(
            chain(floats(6), *block * repeats), [rule()(lambda graph, node, seen=seen: seen.append(node)), *EXACT_RULES]
        )
        visits.append(len(seen))
    assert visits[1] < 4.5 * visits[0]
