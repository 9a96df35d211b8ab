"""Suggests how many ranks to run a model on, for `hw-plugin doctor MODEL`.

These are rules of thumb. `hw-plugin bench --suite scaling` measures what a machine really does.
"""

from collections.abc import Iterator

from hw_plugin.host import Host, layout

GIB = 1 << 30
# A core reads this in a few milliseconds. With less to read in a step, it mostly waits for the
# other threads and for Python.
BYTES_PER_THREAD = 32 << 20
# The KV cache and the activations need room beside the weights.
ROOM = 1.25


def suggest(host: Host, size: int, cpus: set[int] | None = None) -> Iterator[str]:
    """Yields lines of advice on ranks, for a model whose weights take `size` bytes."""
    whole, needed, memory = layout.plan(host, cpus=cpus), size * ROOM, host.memory().total
    threads, nodes = len(whole.threads), set(whole.nodes)
    if needed > memory:
        yield (
            f"It needs about {needed / GIB:.1f} GiB, and there are {memory / GIB:.1f}. "
            "Serve a quantized copy, or split it between hosts."
        )
        return
    yield f"For the fastest single answer: one rank, the default, with {whole}."
    # Each replica holds all the weights, and should hold them on its own node.
    smallest = min(host.node_memory(node).total for node in nodes) if len(nodes) > 1 else memory
    useful = max(layout.MOST_UNPINNED, size // BYTES_PER_THREAD)
    per_node = min(
        max(1, threads // len(nodes) // useful), int(min(smallest, memory / len(nodes)) // needed)
    )
    if (ranks := per_node * len(nodes)) > 1:
        yield f"For the most tokens a second: --data-parallel-size {ranks}."
        for index in range(ranks):
            yield f"  Rank {index}: {layout.plan(host, index, ranks, cpus)}."
