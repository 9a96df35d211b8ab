"""DistilBERT, which is BERT with no token types, and with other names for its weights."""

from typing import ClassVar

from hw_plugin.models import encoder


class _Encoder(encoder.Encoder):
    renames: ClassVar = {
        r"^distilbert\.": "",
        "^transformer": "encoder",
        "q_lin": "self.query",
        "k_lin": "self.key",
        "v_lin": "self.value",
        "out_lin": "output.dense",
        "sa_layer_norm": "attention.output.LayerNorm",
        r"ffn\.lin1": "intermediate.dense",
        r"ffn\.lin2": "output.dense",
        "output_layer_norm": "output.LayerNorm",
    }


class Embedder(encoder.Embedder):
    encoder_class = _Encoder


class SequenceClassifier(encoder.SequenceClassifier):
    encoder_class = _Encoder
    head_renames: ClassVar = {"^pre_classifier": "head.0", "^classifier": "head.2"}

    def activation(self) -> str:
        return "relu"


class TokenClassifier(encoder.TokenClassifier):
    encoder_class = _Encoder
