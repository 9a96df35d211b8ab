"""The tables in docs/support.md, from what passing tests saw. `make support` rewrites them."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE_KEY = "hw_plugin/support"
MARK = "<!-- `make support` writes the rest, from the tests that passed. -->\n"
COLUMNS = (
    "Floats",
    "hw_int8",
    "hw_int4",
    "GGUF",
    "Published",
    "LoRA",
    "TP",
    "PP",
    "DP",
    "EP",
)
_FORMATS = {None: "Floats", "hw_int8": "hw_int8", "hw_int4": "hw_int4", "hw_gguf": "GGUF"}

# Of the test that is running. conftest.py keeps them if it passes.
seen = []


def matched(config):
    """An engine with this VllmConfig gave the reference's answers."""
    model, parallel = config.model_config, config.parallel_config
    features = {
        _FORMATS.get(model.quantization, "Published"): True,
        "LoRA": config.lora_config,
        "TP": parallel.tensor_parallel_size > 1,
        "PP": parallel.pipeline_parallel_size > 1,
        "DP": parallel.data_parallel_size > 1,
        "EP": parallel.enable_expert_parallel,
    }
    weights = "" if Path(model.model).is_dir() else model.model.rpartition("/")[2]
    seen.append(["ran", model.architecture, weights, [name for name, on in features.items() if on]])


def refused(error):
    for line in str(error).splitlines():
        what, _, remedy = line.partition("vllm-hw-plugin cannot run ")[2].partition(". ")
        if what:
            seen.append(["refused", what, remedy.partition(" [type=")[0].removesuffix(".")])


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def tables(records):
    families, refusals = {}, {}
    for kind, name, *rest in records:
        if kind == "ran":
            checkpoints, features = families.setdefault(name, (set(), set()))
            checkpoints.add(rest[0])
            features.update(rest[1])
        else:
            refusals[name] = rest[0]
    ran = [
        [
            name,
            ", ".join(sorted(real - {""})),
            *("yes" * (column in features) for column in COLUMNS),
        ]
        for name, (real, features) in sorted(families.items())
    ]
    return (
        f"\n{_table(['Architecture', 'Real checkpoints', *COLUMNS], ran)}\n"
        f"{_table(['Refused at start-up', 'Remedy'], sorted(refusals.items()))}"
    )


if __name__ == "__main__":
    files = sorted((ROOT / ".pytest_cache/v" / CACHE_KEY).iterdir())
    page = ROOT / "docs/support.md"
    records = [record for file in files for record in json.loads(file.read_text())]
    page.write_text(page.read_text().partition(MARK)[0] + MARK + tables(records))
