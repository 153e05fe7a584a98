"""Attention-based image captioning in JAX.

The public functions are imported on first use, so that importing the package is fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

from caption_jax.common.errors import UserError
from caption_jax.common.memory import disable_garbage_collection

if TYPE_CHECKING:
    from caption_jax.api.compare import compare
    from caption_jax.api.demo import demo
    from caption_jax.api.evaluate import evaluate
    from caption_jax.api.export import export
    from caption_jax.api.inspect import inspect
    from caption_jax.api.load import load
    from caption_jax.api.plan import plan_training
    from caption_jax.api.score import score, score_images
    from caption_jax.api.summarize import metrics, summarize
    from caption_jax.api.sweep import sweep
    from caption_jax.api.train import train
    from caption_jax.bench.harness import benchmark
    from caption_jax.bench.output import plot_benchmark
    from caption_jax.common.cache import list_cache, prune_cache
    from caption_jax.config.loader import load_config
    from caption_jax.report.comparison import format_comparison, plot_comparison
    from caption_jax.report.figures import plot_attention, plot_metrics
    from caption_jax.report.page import write_gallery, write_report
    from caption_jax.runtime.hosts import join_hosts

__all__ = [
    "UserError",
    "benchmark",
    "compare",
    "demo",
    "evaluate",
    "export",
    "format_comparison",
    "inspect",
    "join_hosts",
    "list_cache",
    "load",
    "load_config",
    "metrics",
    "plan_training",
    "plot_attention",
    "plot_benchmark",
    "plot_comparison",
    "plot_metrics",
    "prune_cache",
    "score",
    "score_images",
    "summarize",
    "sweep",
    "train",
    "write_gallery",
    "write_report",
]

_MODULE_BY_NAME = {
    "demo": "api.demo",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "inspect": "api.inspect",
    "load": "api.load",
    "plan_training": "api.plan",
    "score": "api.score",
    "summarize": "api.summarize",
    "train": "api.train",
    "compare": "api.compare",
    "sweep": "api.sweep",
    "score_images": "api.score",
    "format_comparison": "report.comparison",
    "plot_comparison": "report.comparison",
    "benchmark": "bench.harness",
    "join_hosts": "runtime.hosts",
    "list_cache": "common.cache",
    "prune_cache": "common.cache",
    "load_config": "config",
    "metrics": "api.summarize",
    "plot_attention": "report.figures",
    "plot_benchmark": "bench.output",
    "plot_metrics": "report.figures",
    "write_gallery": "report.page",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with disable_garbage_collection():
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
