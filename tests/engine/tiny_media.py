"""Tiny random models that take images or audio, with the processors that vLLM needs for them."""

import copy

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.engine import tiny
from tests.engine.families import FAMILIES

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


def tokenizer(*special, ends_text=False, **named):
    """One token for each byte, then <s> and </s>, then `special` and `named` from 258 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *special, *named.values()])
    if ends_text:
        core.post_processor = processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", 257)]
        )
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, **ends, extra_special_tokens=named or None
    )


def _save(folder, model_class, config, processor):
    torch.manual_seed(0)
    tiny.randomize(model_class(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _as_published(folder):
    """With the tower's names in published checkpoints, which transformers no longer writes."""
    file, old = folder / "model.safetensors", ("vision_tower.", "vision_tower.vision_model.")
    save_file({name.replace(*old): x for name, x in load_file(file).items()}, file)
    return folder


def _clip_images():
    return hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)


def clip(folder):
    size = {"projection_dim": 64}
    config = hf.CLIPConfig(text_config=TEXT | size, vision_config=VISION | size, **size)
    processor = hf.CLIPProcessor(_clip_images(), tokenizer(ends_text=True))
    return _save(folder, hf.CLIPModel, config, processor)


def siglip(folder):
    config = hf.SiglipConfig(text_config=TEXT | {"projection_size": 64}, vision_config=VISION)
    images = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    return _save(folder, hf.SiglipModel, config, hf.SiglipProcessor(images, tokenizer()))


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
    return _as_published(_save(folder, hf.LlavaForConditionalGeneration, config, processor))


QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


_QWEN_TOKENS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_QWEN_IDS = {
    "vision_start_token_id": 258,
    "vision_end_token_id": 259,
    "image_token_id": 260,
    "video_token_id": 261,
}
_QWEN_TOWER = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 4}
_QWEN_SIZES = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}


def _qwen3(width, **tower):
    tower |= {"out_hidden_size": width, "num_position_embeddings": 64, "initializer_range": 0.12}
    images, videos = (
        hf.Qwen2VLImageProcessor(**_QWEN_SIZES),
        hf.Qwen3VLVideoProcessor(**_QWEN_SIZES),
    )
    processor = hf.Qwen3VLProcessor(images, tokenizer(*_QWEN_TOKENS), videos)
    return _QWEN_IDS | {"vision_config": _QWEN_TOWER | tower}, processor


def _qwen2_5(width):
    tower = {"out_hidden_size": width, "patch_size": 16, "window_size": 64}
    tower |= {"fullatt_block_indexes": [1], "initializer_range": 0.12}
    images, videos = (
        hf.Qwen2VLImageProcessor(**_QWEN_SIZES),
        hf.Qwen2VLVideoProcessor(**_QWEN_SIZES),
    )
    processor = hf.Qwen2_5_VLProcessor(images, tokenizer(*_QWEN_TOKENS), videos)
    return _QWEN_IDS | {"vision_config": _QWEN_TOWER | tower}, processor


def _gemma3(width):
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    tokens = tokenizer(**_GEMMA_TOKENS, image_token="<image_soft_token>")
    tokens.add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    ids = {"boi_token_index": 258, "eoi_token_index": 259, "image_token_index": 260}
    tower = {"vision_config": VISION | {"vision_use_head": False}, "mm_tokens_per_image": 16}
    return ids | tower, hf.Gemma3Processor(images, tokens, image_seq_length=16)


def _gemma4(width):
    sizes = {"patch_size": 8, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    audio_tokens = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokens = tokenizer(**_GEMMA_TOKENS, image_token="<|image|>", **audio_tokens)
    ids = {"boi_token_id": 258, "eoi_token_id": 259, "image_token_id": 260, "audio_token_id": 261}
    tower = VISION | {"num_key_value_heads": 4, "head_dim": 16, "pooling_kernel_size": 2}
    tower |= {"position_embedding_size": 64, "default_output_length": 70}
    images, videos = hf.Gemma4ImageProcessor(**sizes), hf.Gemma4VideoProcessor(**sizes)
    processor = hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, tokens, videos)
    more = {"video_token_id": 264, "vision_soft_tokens_per_image": 70}
    return ids | more | {"vision_config": tower}, processor


# What gives the rest of a family's configuration and its processor, and what marks an image.
_TOWERS = {
    "gemma3": (_gemma3, "<start_of_image>"),
    "gemma4": (_gemma4, "<|image|>"),
    "qwen2_5_vl": (_qwen2_5, QWEN_IMAGE),
    "qwen3_vl": (lambda width: _qwen3(width, deepstack_visual_indexes=[0, 1]), QWEN_IMAGE),
    "qwen3_5": (_qwen3, QWEN_IMAGE),
}


def vision_family(folder, name, **changes):
    text = copy.deepcopy(TEXT | {"num_hidden_layers": 2} | FAMILIES[name].config | changes)
    rest, processor = _TOWERS[name][0](text["hidden_size"])
    config = hf.AutoConfig.for_model(name, text_config=text, **rest)
    _save(folder, hf.AutoModelForImageTextToText.from_config, config, processor)
    return _as_published(folder) if name == "gemma3" else folder


def with_image(name, text, seed):
    """The image comes early enough for a prefix that is shared to hold it."""
    picture = image(seed, 64 + seed % 3 * 32, 96)
    return {
        "prompt": text[:20] + _TOWERS[name][1] + text[20:],
        "multi_modal_data": {"image": picture},
    }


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
