"""What the utilities return. Plain values only, so that every client gives the same."""

from typing import TypedDict


class Latency(TypedDict):
    step_s: list[float]
    forward_s: list[float]
    encoder_s: list[float]
    tokens: list[int]
    dropped: int


class MemoryUsage(TypedDict):
    weights_bytes: int
    kv_cache_bytes: int
    peak_bytes: int
    num_blocks: int
    free_blocks: int


class Phase(TypedDict):
    flops: int
    bytes: int
    ideal_s: float
    measured_s: float | None
    hfu: float | None
    bandwidth_utilization: float | None


class HfuInfo(TypedDict):
    peak_flops: float
    peak_bytes_per_s: float
    prefill: Phase
    decode: Phase


class Recaptured(TypedDict):
    graphs: int
    prefill_graph: bool


class Scheduling(TypedDict):
    use_unchunk_sched: bool
    min_prefill_batch: int


class Transfers(TypedDict):
    finished_sending: list[str]
    finished_recving: list[str]


class ProfileStarted(TypedDict):
    directory: str


class Range(TypedDict):
    min: float
    mean: float
    max: float


class Profile(TypedDict):
    csv: str | None
    chart: str | None
    summary: dict[str, Range]
    steps: int
    split_steps: int
    whole_steps: int
    dropped: int
    message: str
