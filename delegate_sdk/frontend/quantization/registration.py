"""Makes PT2E's and torchao's ops known to torch."""

import functools
import importlib
import logging

# On import these report GPU extensions that a CPU build cannot load, and torchao's use of deprecated calls.
_NOISY_LOGGERS = ("torchao", "torch.utils._pytree")


@functools.cache
def register_ops() -> None:
    def only_errors(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    for name in _NOISY_LOGGERS:
        logging.getLogger(name).addFilter(only_errors)
    try:
        importlib.import_module("torch.ao.quantization.fx._decomposed")
        importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
    finally:
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).removeFilter(only_errors)
