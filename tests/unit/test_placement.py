from hw_plugin.host import placement


def test_ranks_split_the_cores_by_numa_node():
    for node_count in (1, 2, 3, 4):
        nodes = [[(node, core) for core in range(6)] for node in range(node_count)]
        for count in range(1, 30):
            shares = [placement.share(nodes, index, count) for index in range(count)]
            taken = [core for share in shares for core in share]
            assert all(shares)
            assert set(taken) == {core for node in nodes for core in node}
            assert len(taken) == max(6 * node_count, count), "a core is shared only if it must be"
            if count >= node_count:
                assert all(len({node for node, _ in share}) == 1 for share in shares)
