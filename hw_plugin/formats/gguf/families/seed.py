"""ByteDance's Seed-OSS."""

from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.settings import Config, named

TITLE = "Seed-OSS"


def _seed_oss(file: File, config: Config) -> Config:
    return named("seed_oss", "SeedOssForCausalLM")


ARCHITECTURES = {"seed_oss": Architecture(_seed_oss)}
