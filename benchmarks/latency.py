"""Milliseconds a call on xnnpack_like, beside ExecuTorch with XNNPACK, ONNX Runtime and OpenVINO.

We and ExecuTorch run one PT2E graph, but for dynamic int8, where each uses its own quantizer.
ONNX Runtime runs its own quantization, with and without its optimizer for
transformers; OpenVINO runs that quantization and NNCF's. A peer's figure is that of its fastest file. In a run, all
take turns in one process; a figure is the median of the runs' medians. The ratio is the fastest peer's time over ours.

The exported programs and the peers' files are kept in the folder: delete a row's to export it again. Ours is lowered
every time. The exit status is 1 if our result on any row is over 3 dB less accurate than ExecuTorch's.
"""

import argparse
import importlib.util
import json
import logging
import sys
import warnings
from pathlib import Path

from latency_report import ROWS, SETS, chosen_rows, less_accurate, report
from turns import machine, positive

PACKAGES = ("executorch", "onnx", "onnxruntime", "openvino", "nncf")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"sets ({', '.join(SETS)}), models, or rows: {', '.join(ROWS)}")
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--runs", type=positive, default=3)
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each engine gets in a run")
    parser.add_argument("--export-only", action="store_true", help="fill the folder, and time nothing")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/latency"))
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks/latency.json"))
    options = parser.parse_args(arguments)
    try:
        options.rows = chosen_rows(options.rows)
    except ValueError as error:
        parser.error(str(error))
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        parser.error(f"this needs {', '.join(missing)}; `make bench-latency` installs the peers and runs it")
    return options


def main() -> int:
    options = parse()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import torch  # these take many seconds, which a mistyped row should not wait for
    from latency_engines import measure
    from latency_files import VERSIONS, files_of

    torch.set_num_threads(1)
    folders = {row: files_of(row, options.folder) for row in options.rows}
    if options.export_only:
        return 0
    records: list[dict] = []
    results = {"machine": machine(), "versions": VERSIONS, "rounds": options.rounds, "records": records}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for row, folder in folders.items():
        print(f"{row}: timing", file=sys.stderr)
        records += measure(row, folder, sorted(set(options.threads)), options.runs, options.rounds)
        options.json.write_text(json.dumps(results, indent=1))  # after each row, so that an interruption loses one
    print(f"{machine()}; {', '.join(f'{tool} {number}' for tool, number in VERSIONS.items())}.")
    print(f"Milliseconds; runs: {options.runs}; rounds in each: {options.rounds}.\n\n{report(records)}")
    return int(any(map(less_accurate, records)))


if __name__ == "__main__":
    sys.exit(main())
