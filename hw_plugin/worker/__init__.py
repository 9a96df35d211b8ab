"""What vLLM calls in the process that holds the model: the worker, its runner and its sampler."""


def __getattr__(name: str) -> type:
    """vLLM is given `hw_plugin.worker.HwWorker`. Importing it loads most of vLLM, so that waits."""
    if name != "HwWorker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hw_plugin.worker.worker import HwWorker

    return HwWorker
