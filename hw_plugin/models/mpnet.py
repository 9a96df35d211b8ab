"""MPNet: BERT with a learned bias on attention, for each head and each range of distances."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank

from hw_plugin.models import encoder
from hw_plugin.native.ops import RelativeBias

_REACH = 128  # All greater distances share a bucket.


class _Embeddings(encoder.Embeddings):
    first_position = 2


class _Encoder(encoder.Encoder):
    embeddings_class = _Embeddings
    renames: ClassVar = {
        r"^mpnet\.": "",
        r"attn\.q\.": "self.query.",
        r"attn\.k\.": "self.key.",
        r"attn\.v\.": "self.value.",
        r"attn\.o\.": "output.dense.",
        r"attention\.LayerNorm": "attention.output.LayerNorm",
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        sizes = self.config.relative_attention_num_buckets, self.config.num_attention_heads
        self.encoder.relative_attention_bias = nn.Embedding(*sizes, dtype=torch.float32)

    def derive_from_weights(self) -> None:
        kernels = self.attention_kernels()
        heads = self.get_parameter("encoder.relative_attention_bias.weight").data.T.split(
            kernels[0].num_heads
        )
        table = heads[get_tensor_model_parallel_rank()].contiguous()
        buckets = MPNetEncoder.relative_position_bucket(torch.arange(-_REACH, _REACH + 1)).int()

        def bias(query: Tensor, key: Tensor) -> RelativeBias:
            return RelativeBias(
                buckets, table.as_strided((len(query), *table.shape), (0, *table.stride()))
            )

        for kernel in kernels:
            kernel.relative_bias = bias


class Embedder(encoder.Embedder):
    encoder_class = _Encoder


class SequenceClassifier(encoder.SequenceClassifier):
    encoder_class = _Encoder
    head_renames: ClassVar = {r"^classifier\.dense": "head.0", r"^classifier\.out_proj": "head.2"}

    def activation(self) -> str:
        return "tanh"


class TokenClassifier(encoder.TokenClassifier):
    encoder_class = _Encoder
