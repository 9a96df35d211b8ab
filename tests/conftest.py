import os

# Before vLLM is imported: keep all traffic on loopback, and let tests send functions to workers.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    UCX_NET_DEVICES="lo",
    VLLM_NO_USAGE_STATS="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_ALLOW_INSECURE_SERIALIZATION="1",
)
