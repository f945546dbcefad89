"""A many-core inference accelerator for delegate_sdk. Its cores are threads; its hooks are in `backend`."""

from delegate_nnpi_like.trace import perfetto_trace, simulated_timeline

__all__ = ["perfetto_trace", "simulated_timeline"]
