"""Tiny random models that take images or audio, with the processors that vLLM needs for them."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.12,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
}
OPTIONS = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 1 << 23,
}


def image(seed, width=64, height=64):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def audio(seed, seconds=1.0):
    return np.random.default_rng(seed).normal(0, 0.1, int(16000 * seconds)).astype("f"), 16000


def tokenizer(*special, ends_text=False):
    """One token for each byte, then <s> and </s>, then `special` from 258 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *special])
    if ends_text:
        core.post_processor = processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", 257)]
        )
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **ends)


def _save(folder, model_class, config, processor):
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _clip_images():
    return hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)


def clip(folder):
    size = {"projection_dim": 64}
    config = hf.CLIPConfig(text_config=TEXT | size, vision_config=VISION | size, **size)
    processor = hf.CLIPProcessor(_clip_images(), tokenizer(ends_text=True))
    return _save(folder, hf.CLIPModel, config, processor)


def llava(folder, *more_tokens):
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**TEXT),
        vision_config=hf.CLIPVisionConfig(**VISION),
        image_token_index=258,
    )
    processor = hf.LlavaProcessor(
        _clip_images(),
        tokenizer("<image>", *more_tokens),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    file = _save(folder, hf.LlavaForConditionalGeneration, config, processor) / "model.safetensors"
    # The names of published checkpoints, which transformers no longer writes.
    old = "vision_tower.", "vision_tower.vision_model."
    save_file({name.replace(*old): x for name, x in load_file(file).items()}, file)
    return folder


QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def qwen3_vl(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    config = hf.Qwen3VLConfig(
        text_config=TEXT
        | {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "rope_parameters": rope | {"mrope_interleaved": True},
        },
        vision_config={
            "depth": 3,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_heads": 4,
            "out_hidden_size": 64,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0, 1],
            "initializer_range": 0.12,
        },
        vision_start_token_id=258,
        vision_end_token_id=259,
        image_token_id=260,
        video_token_id=261,
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}}
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**sizes),
        tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
        hf.Qwen3VLVideoProcessor(**sizes),
    )
    return _save(folder, hf.Qwen3VLForConditionalGeneration, config, processor)


QWEN_AUDIO = "<|audio_bos|><|AUDIO|><|audio_eos|>"


def qwen2_audio(folder):
    encoder = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = hf.Qwen2AudioConfig(
        audio_config=encoder | {"encoder_ffn_dim": 48, "num_mel_bins": 16},
        text_config=TEXT | {"model_type": "qwen2", "num_key_value_heads": 2},
        audio_token_index=258,
    )
    processor = hf.Qwen2AudioProcessor(
        hf.WhisperFeatureExtractor(feature_size=16),
        tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"),
    )
    return _save(folder, hf.Qwen2AudioForConditionalGeneration, config, processor)
