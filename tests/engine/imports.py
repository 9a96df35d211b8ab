"""What every engine would import after it forks. Importing it first lets them all share it."""

import gc
from unittest import mock

# Once torch has looked for a GPU, vLLM would not let a forked server fork its engine.
with mock.patch("torch._C._cuda_getDeviceCount", return_value=0, create=True):
    import vllm.entrypoints.cli.serve
    import vllm.model_executor.models.llama  # noqa: F401

    import hw_plugin.engine.scheduler
    import hw_plugin.worker.worker  # noqa: F401

gc.freeze()  # A collection in a fork would copy every page, and take a second each time.
