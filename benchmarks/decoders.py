"""distilgpt2's decoding step on each engine, for deployment.py. A step is (ids [1, 1], positions [1]) -> logits."""

import copy
import importlib.util
import statistics
import time

import generate
import numpy as np
import torch
import transformers

import delegate_sdk

CONTEXT = 128


class ExplicitCache(torch.nn.Module):
    """The usual form for ONNX, which has no state: the cache goes in, and comes out one position longer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, positions, *past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        # One new token sees the whole cache; a ready mask keeps the code that builds one out of the graph.
        mask = torch.zeros(1, 1, 1, past[0].shape[2] + 1)
        logits = self.model(ids, past_key_values=cache, position_ids=positions[None], attention_mask=mask).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def with_linears(model):
    """A copy with nn.Linear for GPT-2's Conv1D, which the peers' 4-bit quantizers would leave in float."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, transformers.Conv1D):
            linear = torch.nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, linear)
    return model.requires_grad_(False)


def cache_of(config, length):
    return [np.zeros((1, config.n_head, length, config.n_embd // config.n_head), np.float32)] * (2 * config.n_layer)


def onnx_file(model, scheme, folder):
    """The 4-bit schemes are ONNX Runtime's own quantization, in groups of 32 as ours is."""
    path = folder / f"distilgpt2-{scheme or 'fp32'}.onnx"
    if path.exists():
        return path
    if scheme is None:
        past = {f"past{i}": torch.tensor(part) for i, part in enumerate(cache_of(model.config, 2))}
        names, axes = ["ids", "positions", *past], {name: {2: "length"} for name in past}
        example = (*generate.call([0], 2), *past.values())
        torch.onnx.export(
            ExplicitCache(with_linears(model)).eval(), example, path, input_names=names, dynamic_axes=axes, dynamo=False
        )
        return path
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    graph = onnx.load(onnx_file(model, None, folder))
    level = {"8da4w": 4, "weight_int4": 1}[scheme]  # activations in int8, or in float32
    quantizer = MatMulNBitsQuantizer(graph, block_size=32, is_symmetric=True, accuracy_level=level)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    return path


def onnx_step(run, config):
    past = cache_of(config, 0)

    def step(ids, positions):
        outputs = run(ids, positions, *past)
        past[:] = (outputs[i + 1] for i in range(len(past)))
        return outputs[0]

    return step


def executorch_file(model, scheme, folder):
    """The module that we lower too, in float32 or in torchao's 8da4w."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    path = folder / f"distilgpt2-{scheme or 'fp32'}.pte"
    if not path.exists():
        cached = generate.CachedGpt2(with_linears(model), CONTEXT).eval()
        if scheme:
            quantize_(cached, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
        exported = torch.export.export(cached, generate.call([0], 0))
        edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        path.write_bytes(edge.to_executorch().buffer)
    return path


def executorch_step(path, threads):
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(threads)
    loaded = portable_lib._load_for_executorch(str(path))
    return lambda *inputs: loaded.forward(tuple(map(torch.from_numpy, inputs)))[0]


def our_file(model, scheme, folder):
    path = folder / f"distilgpt2-{scheme or 'fp32'}.dlg"
    if not path.exists():
        delegate_sdk.lower(generate.export_methods(model, CONTEXT, scheme), ["xnnpack_like"], strict=True).save(path)
    return path


def eager_step(model, threads):
    torch.set_num_threads(threads)
    cache = transformers.DynamicCache()
    return torch.inference_mode()(lambda ids, _: model(torch.from_numpy(ids), past_key_values=cache).logits)


def engines(model, scheme, folder, onnx_openers):
    """For each installed engine that has the scheme, a function from a thread count to a step with an empty cache."""
    ours = our_file(model, scheme, folder)
    starts = {"ours": lambda threads: delegate_sdk.load(ours, threads=threads).methods["decode"]}
    for name, opener in onnx_openers.items():
        graph = onnx_file(model, scheme, folder)
        starts[name] = lambda threads, opener=opener, graph=graph: onnx_step(opener(threads)(graph), model.config)
    if scheme != "weight_int4" and importlib.util.find_spec("executorch"):
        program = executorch_file(model, scheme, folder)
        starts["executorch"] = lambda threads: executorch_step(program, threads)
    if scheme is None:
        starts["pytorch"] = lambda threads: eager_step(model, threads)
    return starts


def decode(step, prompt, expected):
    """Steps a second, and how many choices were the expected ones. Every engine is fed the same text."""
    times, chosen = [], []
    for position, token in enumerate(prompt + expected[:-1]):
        inputs = np.array([[token]], np.int64), np.array([position], np.int64)
        start = time.perf_counter()
        logits = step(*inputs)
        times.append(time.perf_counter() - start)
        chosen.append(int(logits.argmax()))
    count = len(expected)
    return 1 / statistics.median(times[-count:]), int(np.equal(chosen[-count:], expected).sum())
