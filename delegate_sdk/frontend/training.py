"""Finds the ops that show a model to have been exported in training mode."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from delegate_sdk.frontend.aliases import op_name

_DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout"
# op: the arguments that are all set when it is random
_SWITCHES = {
    **dict.fromkeys(_DROPOUTS.split(), ("p", "train")),
    **dict.fromkeys(("rrelu", "rrelu_with_noise", "rrelu_with_noise_functional"), ("training",)),
    **dict.fromkeys(("scaled_dot_product_attention", "_scaled_dot_product_attention_math"), ("dropout_p",)),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), ("dropout", "train")),
}


def training_nodes(programs: Iterable[Any]) -> Iterator[Any]:
    modules = (m for program in programs for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        if switches := _SWITCHES.get(op_name(node).removesuffix("_")):
            given = dict(zip((p.name for p in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
            if all(given.get(name) for name in switches):
                yield node
