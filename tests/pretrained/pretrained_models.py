"""Checks seven pretrained Hugging Face models against PyTorch, in float32, from Python and from C.

They are downloaded on first use. Two language models also generate text with their caches, in examples/generate.c.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from support.tiny_language_models import generate_from_c, pytorch_tokens
from torch.export import Dim

import delegate_sdk
from delegate_sdk.frontend.quantization.registration import register_ops
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.testing.c_runtime import CSession

LIMIT = 1e-4  # of each output's range
LANGUAGE_MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TIMM_NAMES = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    r"model\.layer(\d)\.": lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers.",
    r"\.conv(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.convolution.",
    r"\.bn(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.normalization.",
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}
PROMPT = "The best way to put a model on new hardware is"


def images(batch):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def sentences(batch, length):
    lengths = torch.linspace(length, length // 2, batch)[:, None]
    return {
        "input_ids": torch.randint(100, 30000, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def photographs(height, width):
    import skimage.data

    for image in (skimage.data.coffee(), skimage.data.chelsea()):
        pixels = torch.tensor(image).permute(2, 0, 1)[None] / 255
        yield {"pixel_values": (torch.nn.functional.interpolate(pixels, (height, width), mode="area") - 0.45) / 0.225}


class Detector(torch.nn.Module):
    """Gives only the boxes that score above a threshold, so their number depends on the image."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        found = self.model(pixel_values=pixel_values)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        kept = scores > 0.5
        return {"scores": scores[kept], "labels": labels[kept], "boxes": found.pred_boxes[0, kept]}


def detr():
    """Its checkpoint names the backbone's weights as timm does. Here they go into transformers' own ResNet-50."""
    import transformers as hf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    name, backbone = "facebook/detr-resnet-50", hf.ResNetConfig(out_features=["stage4"])
    weights = {}
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        for pattern, replacement in TIMM_NAMES.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = tensor
    config = hf.DetrConfig(backbone_config=backbone, num_labels=91)
    model, found = hf.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not found["missing_keys"], found["missing_keys"]
    return Detector(model)


def recipes():
    """By name: how to load the model, the keywords of each call, and the dynamic axes of every input."""
    import transformers as hf

    def auto(kind, name, **config):
        return lambda: getattr(hf, kind).from_pretrained(name, **config)

    text = {0: Dim("batch", min=1, max=16), 1: Dim("length", min=2, max=256)}
    return {
        "resnet50": (auto("AutoModelForImageClassification", "microsoft/resnet-50"), [images(1)], None),
        "minilm": (
            auto("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", use_cache=False),
            [sentences(2, 24), sentences(5, 41), sentences(1, 7)],
            text,
        ),
        "distilgpt2": (
            auto("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
            [sentences(2, 12), sentences(1, 29)],
            text,
        ),
        "dinov2_small": (auto("AutoModel", "facebook/dinov2-small"), [images(1)], None),
        "whisper_tiny_encoder": (
            lambda: auto("AutoModel", "openai/whisper-tiny")().encoder,
            [{"input_features": torch.randn(1, 80, 3000)}],
            None,
        ),
        "wav2vec2": (
            auto("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
            [{"input_values": torch.randn(1, samples)} for samples in (16_000, 41_234)],
            {1: Dim.DYNAMIC},
        ),
        "detr": (detr, list(photographs(320, 416)), None),
    }


def worst_error(got, want):
    assert list(got) == list(want), f"the outputs are {list(got)}, not {list(want)}"
    errors = []
    for ours, theirs in zip(got.values(), (tensor.numpy() for tensor in want.values()), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        errors.append(np.abs(ours - theirs).max() / (np.ptp(theirs) or np.abs(theirs).max()))
    return np.max(errors)


def check(name, load, calls, axes, backends, path):
    model = load().eval()
    exported = torch.export.export(model, (), calls[0], dynamic_shapes=axes and dict.fromkeys(calls[0], axes))
    program = delegate_sdk.lower(exported, backends)
    program.save(path)
    steps = program.describe()["steps"]
    on_host = sum(len(step["ops"]) for step in steps if step["backend"] is None)
    is_whole = len(steps) == 1 or isinstance(model, Detector)  # a size from data ends a step
    right = backends != ["xnnpack_like"] or (is_whole and not on_host)
    if not right:
        print(f"SPLIT  {name}: xnnpack_like should take all of it")
    with delegate_sdk.load(path) as session, torch.no_grad():
        for call in calls:
            error, shape = worst_error(session.run(**call), model(**call)), list(next(iter(call.values())).shape)
            verdict = "right" if error <= LIMIT else "WRONG"
            print(f"{verdict}  {name} {shape}: off by {error:.1e}; steps {len(steps)}, host ops {on_host}", flush=True)
            right &= verdict == "right"
        if libraries := libraries_of(backends):
            with CSession(path, libraries) as from_c:
                for call in calls:
                    results = from_c.run(*(tensor.numpy() for tensor in call.values()))
                    same = [r.tobytes() for r in results] == [r.tobytes() for r in session.run(**call).values()]
                    print(f"{'right' if same else 'WRONG'}  {name} from C, against Python's bits", flush=True)
                    right &= same
    return right


def libraries_of(backends):
    return [library for name in backends if (library := find_plugin(name).backend.library)]


def check_generation(name, backends, folder, count=32):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODELS[name], dtype=torch.float32).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODELS[name]).encode(PROMPT)
    delegate_sdk.lower(delegate_sdk.text.export(model, 64), backends, strict=True).save(folder / "text.dlg")
    done = generate_from_c(folder / "text.dlg", libraries_of(backends)[0], count, *prompt)
    same = [*map(int, done.stdout.split())] == pytorch_tokens(model, prompt, count)
    print(
        f"{'right' if same else 'WRONG'}  {name} with its cache from C, against PyTorch's {count} tokens", done.stderr
    )
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--backend", default="xnnpack_like", metavar="NAME|none")
    options = parser.parse_args()
    register_ops()  # quietly, before transformers imports torchao
    torch.manual_seed(0)
    known, backends = recipes(), [] if options.backend == "none" else [options.backend]
    every = list({**known, **LANGUAGE_MODELS})
    if unknown := set(options.names) - set(every):
        parser.error(f"no such model: {', '.join(unknown)}; there are {', '.join(every)}")
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or every:
            if name in known:
                verdicts.append(check(name, *known[name], backends, Path(folder) / f"{name}.dlg"))
            if name in LANGUAGE_MODELS and libraries_of(backends):
                verdicts.append(check_generation(name, backends, Path(folder)))
            elif name in LANGUAGE_MODELS:
                print(f"skipped  {name} from C, since {options.backend} has no C library")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
