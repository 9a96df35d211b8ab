"""What the encoders that vLLM lacks have in common: BERT's layers, and three kinds of head.

Each family subclasses `Encoder`, and names its checkpoints' weights as BERT's are named.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.tokwise import pooler_for_token_classify
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.bert import BertModel
from vllm.model_executor.models.interfaces import SupportsCrossEncoding, SupportsQuant
from vllm.model_executor.models.interfaces_base import attn_type, default_pooling_type
from vllm.model_executor.models.utils import AutoWeightsLoader, maybe_prefix

Weights = Iterable[tuple[str, Tensor]]


class Embeddings(nn.Module):
    first_position = 0  # The row of the table of positions that a text's first token takes.

    def __init__(self, config: Any) -> None:
        super().__init__()

        def table(rows: int) -> VocabParallelEmbedding | None:
            return VocabParallelEmbedding(rows, config.hidden_size) if rows else None

        has_positions = getattr(config, "position_biased_input", True)
        self.word_embeddings = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = table(has_positions * config.max_position_embeddings)
        self.token_type_embeddings = table(getattr(config, "type_vocab_size", 0))
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, input_ids: Tensor, positions: Tensor, token_type_ids: Tensor) -> Tensor:
        hidden = self.word_embeddings(input_ids)
        if self.position_embeddings:
            hidden = hidden + self.position_embeddings(positions + self.first_position)
        if self.token_type_embeddings:
            hidden = hidden + self.token_type_embeddings(token_type_ids)
        return self.LayerNorm(hidden)


class Encoder(BertModel):
    embeddings_class: ClassVar[type[Embeddings]] = Embeddings
    # Patterns, with what replaces them, that turn a checkpoint's names into BERT's.
    renames: ClassVar[dict[str, str]] = {}
    config: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        embeddings = self.embeddings_class
        super().__init__(vllm_config=vllm_config, prefix=prefix, embedding_class=embeddings)

    def attention_kernels(self) -> list[Any]:
        """Returns each layer's HwAttentionImpl."""
        return [layer.attention.self.attn.impl for layer in self.encoder.layer]  # type: ignore[union-attr]

    def forward(self, input_ids: Tensor, positions: Tensor, token_type_ids: Tensor) -> Tensor:  # type: ignore[override]
        return self.encoder(self.embeddings(input_ids, positions, token_type_ids))


@attn_type("encoder_only")
@default_pooling_type(seq_pooling_type="CLS", tok_pooling_type="ALL")
class _Model(nn.Module, SupportsQuant):
    is_pooling_model = True
    packed_modules_mapping: ClassVar = BertModel.packed_modules_mapping  # type: ignore[misc]
    encoder_class: ClassVar[type[Encoder]]
    # Like Encoder's, for the weights of the head. Those of any other head are left out.
    head_renames: ClassVar[dict[str, str]] = {}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        self.model = self.encoder_class(
            vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model")
        )
        self.pooler = self.make_pooler(vllm_config.model_config)

    def make_pooler(self, config: Any) -> nn.Module:
        raise NotImplementedError

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self, input_ids: Tensor, positions: Tensor, token_type_ids: Tensor, **unused: None
    ) -> Tensor:
        return self.model(input_ids, positions, token_type_ids)

    def _renamed(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            for pattern, replacement in (self.model.renames | self.head_renames).items():
                name = re.sub(pattern, replacement, name)
            if name.startswith(("embeddings.", "encoder.")):
                yield f"model.{name}", weight
            elif name.startswith("head."):
                yield name, weight

    def load_weights(self, weights: Weights) -> set[str]:
        wanted = (pair for pair in self._renamed(weights) if not pair[0].endswith("position_ids"))
        return AutoWeightsLoader(self).load_weights(wanted)


class Embedder(_Model):
    def make_pooler(self, config: Any) -> nn.Module:
        return DispatchPooler.for_embedding(config.pooler_config)


class SequenceClassifier(_Model, SupportsCrossEncoding):
    """A classifier whose head is two layers, `head.0` and `head.2`, with an activation between."""

    def activation(self) -> str:
        raise NotImplementedError

    def make_pooler(self, config: Any) -> nn.Module:
        width, dtype = self.config.hidden_size, config.head_dtype
        self.head = nn.Sequential(
            nn.Linear(width, width, dtype=dtype),
            get_act_fn(self.activation()),
            nn.Linear(width, self.config.num_labels, dtype=dtype),
        )
        return DispatchPooler.for_seq_cls(config.pooler_config, classifier=self.head)


class TokenClassifier(_Model):
    head_renames: ClassVar = {"^classifier": "head"}

    def make_pooler(self, config: Any) -> nn.Module:
        sizes = self.config.hidden_size, self.config.num_labels
        self.head = nn.Linear(*sizes, dtype=config.head_dtype)
        return pooler_for_token_classify(config.pooler_config, classifier=self.head)
