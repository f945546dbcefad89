"""How quickly the page of `inspect --html` opens and scrolls, in headless Chromium with no GPU.

A turn of the wheel is timed until a screenshot shows it, since pixels are drawn after the page's scripts have run.
The time of a screenshot of the still page is given beside it.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "tools"))
from chromium import Chromium

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURN_PIXELS = 600


def lower_model(path):
    """Many steps: bfloat16 is kept on the host, between delegated norms, and every layer reads the first step."""
    import torch
    import transformers

    import delegate_sdk

    class OnlyFloat32:
        @delegate_sdk.hookimpl
        def delegate_partition(self, node):
            return False if any(value.dtype.itemsize == 2 for value in (*node.inputs, *node.outputs)) else None

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    shapes = {"input_ids": {1: torch.export.Dim("tokens", min=2, max=512)}, "use_cache": None}
    exported = torch.export.export(model, (torch.arange(20)[None],), {"use_cache": False}, dynamic_shapes=shapes)
    delegate_sdk.lower(exported, ["xnnpack_like"], extensions=[OnlyFloat32()]).save(path)
    return path


def measure(page, folder, turns):
    with Chromium(folder / "profile", 1280, 800) as browser:

        def shown(action, *arguments):
            start = time.perf_counter()
            action(*arguments)
            browser.settle()
            browser.screenshot(folder / "screen.png")
            return 1000 * (time.perf_counter() - start)

        opening = shown(browser.open, page)
        rows, steps = (browser.evaluate(f"document.querySelectorAll('{kind}').length") for kind in (".row", ".band"))
        print(f"{rows} nodes in {steps} steps; the page opens in {opening:.0f} ms")
        times = {"nothing": [shown(lambda: None) for _ in range(turns)]}
        times["a turn of the wheel"] = [shown(browser.wheel, "#scroller", TURN_PIXELS) for _ in range(turns)]
        if not browser.evaluate("document.getElementById('scroller').scrollTop"):
            sys.exit("The page did not scroll; give a larger model.")
        times["the Down key"] = [shown(browser.press, "ArrowDown") for _ in range(turns)]
    print(f"{'until a screenshot shows':<26}{'median':>9}{'most':>10}")
    for action, each in times.items():
        print(f"{action:<26}{statistics.median(each):6.0f} ms{max(each):7.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help=f"a .dlg file or its page (default: download {MODEL})")
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        page = given = options.file or lower_model(folder / "model.dlg")
        if given.suffix != ".html":
            page = folder / "page.html"
            command = [sys.executable, "-m", "delegate_sdk.cli", "inspect", given, "--html", page]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        measure(page, folder, options.turns)


if __name__ == "__main__":
    main()
