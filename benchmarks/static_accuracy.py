"""The accuracy of static int8 on three pretrained models, beside ONNX Runtime's quantizer and NNCF.

All get the same calibration, and are scored on other inputs, against float32 PyTorch. A peer's figure is that of its
best setting, with its graph run in float32, so that no saturating kernel counts against it. Models are downloaded.
"""

import argparse
import contextlib
import io
import itertools
import logging
import re
import resource
import tempfile
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage.data
import torch
from PIL import Image
from torch.export import Dim

import delegate_sdk
from delegate_sdk.frontend.quantization.registration import register_ops

COUNT = 32  # of inputs to calibrate on, and to score
PHOTOGRAPHS = (
    ("astronaut", "coffee", "rocket", "immunohistochemistry", "camera", "coins", "brick", "hubble_deep_field"),
    ("chelsea", "stereo_motorcycle", "retina", "clock", "grass", "page", "moon", "gravel"),
)


def crops(names, mean, deviation):
    """Seeded squares of at least half of a photograph's height."""
    rng = np.random.default_rng(0)
    for name in itertools.islice(itertools.cycle(names), COUNT):
        array = getattr(skimage.data, name)()
        image = Image.fromarray(array[0] if isinstance(array, tuple) else array).convert("RGB")
        side = int(min(image.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(size - side + 1)) for size in image.size)
        square = image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        pixels = (np.asarray(square) / 255 - mean) / deviation
        yield (torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None].contiguous(),)


def sentences(text, tokenizer):
    found = [s for s in re.split(r"(?<=[.:;]) ", " ".join(text.split())) if 40 < len(s) < 400]
    for sentence in found[:: len(found) // COUNT][:COUNT]:
        given = tokenizer(sentence, return_tensors="pt")
        yield given["input_ids"], given["attention_mask"]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels).logits


class Embedding(Logits):
    def forward(self, ids, mask):
        return (self.model(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def decibels(got, wanted):
    return 10 * np.log10(np.square(wanted).sum() / np.square(got - wanted).sum())


def cosine(got, wanted):
    return np.mean((got * wanted).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(wanted, axis=1))


def classifier(name, *normalization):
    import transformers

    model = Logits(transformers.AutoModelForImageClassification.from_pretrained(name))
    return model, *(list(crops(names, *normalization)) for names in PHOTOGRAPHS), decibels


def encoder(name):
    import transformers

    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = topics["objects"] + topics["types"], (Path(__file__).parents[1] / "LICENSE").read_text()
    return Embedding(model), *(list(sentences(text, tokenizer)) for text in texts), cosine


MODELS = {
    "minilm": lambda: encoder("sentence-transformers/all-MiniLM-L6-v2"),
    "vit": lambda: classifier("google/vit-base-patch16-224", 0.5, 0.5),
    "resnet50": lambda: classifier("microsoft/resnet-50", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}


def ours(model, calibration, folder):
    lengths = [{1: Dim("length", max=512)}] * 2 if isinstance(model, Embedding) else None
    exported = torch.export.export(model, calibration[0], dynamic_shapes=lengths)
    start = time.perf_counter()
    quantized = delegate_sdk.quantize(exported, "static", calibration, backend="xnnpack_like")
    seconds, megabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    delegate_sdk.lower(quantized, ["xnnpack_like"], strict=True).save(folder / "model.dlg")
    yield f"in {seconds:.0f} s, at most {megabytes:.0f} MB so far", delegate_sdk.load(folder / "model.dlg").run


def onnx_file(model, calibration, folder):
    """With the names of its inputs, and each call by those."""
    path, names = folder / "float.onnx", [f"input_{i}" for i in range(len(calibration[0]))]
    axes = {name: {1: "length"} for name in names} if isinstance(model, Embedding) else None
    if not path.exists():
        torch.onnx.export(model, calibration[0], path, input_names=names, dynamic_axes=axes, dynamo=False)
    return path, [dict(zip(names, (x.numpy() for x in call), strict=True)) for call in calibration]


def simulated(file):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, settings)
    return lambda *call: session.run(None, {f"input_{i}": x.numpy() for i, x in enumerate(call)})[0]


def onnxruntime(model, calibration, folder):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self, feeds):
            self.feeds = iter(feeds)

        def get_next(self):
            return next(self.feeds, None)

    path, feeds = onnx_file(model, calibration, folder)
    layers = ["MatMul", "Gemm", "Conv"]
    if not any(isinstance(layer, torch.nn.LayerNorm) for layer in model.modules()):
        choices = {"all ops": {}, "layers only": {"op_types_to_quantize": layers}}
    else:
        choices = {
            "all ops": {},
            "layers' inputs only": {
                "op_types_to_quantize": layers,
                "extra_options": {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": layers},
            },
        }
    same_shapes = len({call[0].shape for call in calibration}) == 1  # its histograms need that
    for method, (choice, settings) in itertools.product(["MinMax", "Percentile"][: 1 + same_shapes], choices.items()):
        chosen = quantization.CalibrationMethod[method]
        with contextlib.redirect_stdout(io.StringIO()):
            quantization.quantize_static(
                path, folder / "int8.onnx", Reader(feeds), per_channel=True, calibrate_method=chosen, **settings
            )
        yield f"{method}, {choice}", simulated(folder / "int8.onnx")


def nncf(model, calibration, folder):
    import nncf
    import onnx

    path, feeds = onnx_file(model, calibration, folder)
    is_transformer = any(isinstance(layer, torch.nn.LayerNorm) for layer in model.modules())
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    for alpha in (0.95, 0.5) if is_transformer else (0.95,):
        advanced = nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.DISABLE, smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=alpha)
        )
        with contextlib.redirect_stdout(io.StringIO()):
            quantized = nncf.quantize(
                onnx.load(path),
                nncf.Dataset(feeds),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(feeds),
                model_type=kind,
                advanced_parameters=advanced,
            )
        yield f"mixed{f', SmoothQuant {alpha}' * is_transformer}", simulated(quantized.SerializeToString())


def main():
    quantizers = {quantizer.__name__: quantizer for quantizer in (ours, onnxruntime, nncf)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--quantizers", nargs="+", choices=quantizers, default=list(quantizers))
    options = parser.parse_args()
    register_ops()  # quietly, before transformers imports torchao
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| model | quantizer | setting | score |\n| --- | --- | --- | --- |")
    for name in options.models:
        model, calibration, scored, score = MODELS[name]()
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            wanted = np.concatenate([model.eval()(*call) for call in scored])
            for quantizer in options.quantizers:
                for setting, run in quantizers[quantizer](model, calibration, Path(folder)):
                    found = score(np.concatenate([run(*call) for call in scored]), wanted)
                    print(f"| {name} | {quantizer} | {setting} | {score.__name__} {found:.4g} |", flush=True)


if __name__ == "__main__":
    main()
