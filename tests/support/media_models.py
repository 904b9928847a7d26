"""Small multimodal models with random weights, laid out as their families are on the hub."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.tools import PROSE

_STEMS = {
    "smolvlm": "SmolVLM",
    "idefics3": "Idefics3",
    "llava": "Llava",
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2_5_VL",
    "qwen3_vl": "Qwen3VL",
    "qwen2_audio": "Qwen2Audio",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "gemma3": "Gemma3",
}
FAMILIES = tuple(_STEMS)
QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")  # they take video too

_TEXT = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_DELTA_NET = {
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
# A token takes every expert, so that no rounding changes a choice. Routing has its own tests.
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def write_media_model(folder, family):
    """A folder that AutoProcessor and `model_class(family)` load."""
    import safetensors.torch
    import torch
    import transformers

    build = {"smolvlm": _smol, "idefics3": _smol, "llava": _llava, "qwen2_audio": _qwen_audio}
    build["gemma3"] = _gemma
    config, processor, renames = build.get(family, _qwen_vl)(transformers, family)
    config.architectures = [model_class(family).__name__]
    with torch.random.fork_rng([]):
        initial = model_class(family)(config).state_dict()
    if tied := family == "gemma3":
        del initial["lm_head.weight"]
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, tensor in sorted(initial.items()):
        values = torch.randn(shape := tensor.shape, generator=generator)
        if len(shape) > 1:
            inputs = shape[-1] if "experts" in name else shape[1:].numel()
            values *= 1.0 if "embed_tokens" in name and not tied else 1.2 / inputs**0.5
        elif name.endswith("A_log"):
            values -= 4  # so that the state lasts from a picture to the answer
        else:  # a norm that adds one to its weight starts from zero
            values = 0.1 * values + (name.endswith("weight") and bool(tensor.any()))
        for old, new in renames:
            name = re.sub(old, new, name)
        tensors[name] = values.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    stop = processor.tokenizer.eos_token_id
    transformers.GenerationConfig(eos_token_id=stop).save_pretrained(folder)
    return folder


def model_class(family):
    import transformers

    return getattr(transformers, _STEMS[family] + "ForConditionalGeneration")


def _tokenizer(tf, special, *, roles=None, adds_bos=False, **named):
    """`roles` are the tokens that a processor finds as attributes of its tokeniser."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([PROSE], trainer)
    inner.add_special_tokens([*named.values(), *special, *(roles or {}).values()])
    if adds_bos:
        bos = named["bos_token"]
        ids = [(bos, inner.token_to_id(bos))]
        inner.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=ids)
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, **named, **(roles or {}))


def _parts(**marks):
    """Jinja for the content of a message `m`: a string, or a list of text and these media."""
    media = "".join(f"{{% elif p.type == '{kind}' %}}{mark}" for kind, mark in marks.items())
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{% if p.type == 'text' %}{{ p.text }}" + media + "{% endif %}{% endfor %}{% endif %}"
    )


def _chatml(content):
    return (
        "{% set seen = namespace(sounds=0) %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}" + content + "<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _smol(tf, family):
    """Tiles of 32 pixels and 4 rows, up to 2 by 2 of them and one of the whole."""
    roles = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    tokenizer = _tokenizer(
        tf,
        [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
        roles=roles,
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    marks = {"image": "<image>"} | ({"video": "<video>"} if family == "smolvlm" else {})
    template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
        "{{ '' if m.content is not string and m.content[0].type == 'image' else ' ' }}"
        + _parts(**marks)
        + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    tile = {"longest_edge": 32}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": tile}
    shared = {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": template}
    if family == "smolvlm":
        sampling = {"fps": 1, "max_frames": 8, "video_size": tile}
        video = tf.SmolVLMVideoProcessor(size=tile, max_image_size=tile, video_sampling=sampling)
        images = tf.SmolVLMImageProcessor(**sizes)
        processor = tf.SmolVLMProcessor(image_processor=images, video_processor=video, **shared)
    else:
        images = tf.Idefics3ImageProcessor(**sizes)
        processor = tf.Idefics3Processor(image_processor=images, **shared)
    config = (tf.SmolVLMConfig if family == "smolvlm" else tf.Idefics3Config)(
        text_config=_TEXT | {"model_type": "llama"} | _ends(tokenizer),
        vision_config=_VISION | {"image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
    return config, processor, []


def _llava(tf, _):
    """Every picture is 56 pixels square, and 16 rows."""
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = _tokenizer(tf, [], roles={"image_token": "<image>"}, adds_bos=True, **named)
    # Pictures come before the text of their message, wherever they were in it.
    template = (
        "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
        "{% if m.content is string %}{{ m.content }} {% else %}"
        "{% for p in m.content if p.type == 'image' %}<image>\n{% endfor %}"
        "{% for p in m.content if p.type == 'text' %}{{ p.text }} {% endfor %}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    processor = tf.LlavaProcessor(
        image_processor=tf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56),
        tokenizer=tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    config = tf.LlavaConfig(
        text_config=_TEXT | {"model_type": "llama"} | _ends(tokenizer),
        vision_config=_VISION
        | {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14},
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
        tie_word_embeddings=False,
    )
    return config, processor, [*_WRAPPED, _OLD_TOWER]


def _qwen_vl(tf, family):
    """A row for each 28 pixels square (32 from Qwen3 on), and from 4 to 48 rows a picture."""
    names = {
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
    }
    special = ["<|im_start|>", *names.values(), "<|vision_pad|>"]
    tokenizer = _tokenizer(tf, special, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    marks = {kind: f"<|vision_start|>{names[kind]}<|vision_end|>" for kind in ("image", "video")}
    patch = 16 if family.startswith("qwen3") else 14

    def sizes(most):
        area = (2 * patch) ** 2
        return {
            "patch_size": patch,
            "size": {"shortest_edge": 4 * area, "longest_edge": most * area},
        }

    vision = {"depth": 3, "num_heads": 2, "patch_size": patch}
    newer = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": _TEXT["hidden_size"]}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    text = _TEXT | _ends(tokenizer) | {"rope_parameters": rope}
    renames = [(r"^model\.visual", "visual"), (r"^model\.language_model", "model")]
    video = tf.Qwen2VLVideoProcessor(**sizes(12))
    if family == "qwen2_vl":
        kinds = tf.Qwen2VLConfig, tf.Qwen2VLProcessor
        vision |= {"embed_dim": 32, "hidden_size": _TEXT["hidden_size"], "mlp_ratio": 2}
    elif family == "qwen2_5_vl":
        kinds = tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLProcessor
        vision |= newer | {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    else:
        kinds = getattr(tf, f"{_STEMS[family]}Config"), tf.Qwen3VLProcessor
        vision |= newer | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
        text["head_dim"] = 32
        video, renames = tf.Qwen3VLVideoProcessor(**sizes(96)), []
    if family.startswith("qwen3_5"):
        del vision["deepstack_visual_indexes"]
        rope |= {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}
        text |= _DELTA_NET | (_EXPERTS if family == "qwen3_5_moe" else {})
    ids = {f"{n}_token_id": tokenizer.convert_tokens_to_ids(token) for n, token in names.items()}
    config = kinds[0](text_config=text, vision_config=vision, tie_word_embeddings=False, **ids)
    processor = kinds[1](
        image_processor=tf.Qwen2VLImageProcessor(**sizes(48)),
        tokenizer=tokenizer,
        video_processor=video,
        chat_template=_chatml(_parts(**marks)),
    )
    return config, processor, renames


def _gemma(tf, _):
    """Every picture is 36 rows, which is more than a page and more than the window."""
    roles = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = _tokenizer(tf, ["<|im_start|>"], roles=roles, adds_bos=True, **named)
    # As in Gemma's vocabulary, so the newlines around a picture join those beside them.
    tokenizer.add_tokens(["\n" * count for count in range(1, 6)])
    # Like Gemma's, it writes only the first part of a system message.
    template = (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        "{% if m.role == 'system' and m.content is not string %}{{ m.content[0].text }}{% else %}"
        + _parts(image="<start_of_image>")
        + "{% endif %}</s>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>model\n{% endif %}"
    )
    processor = tf.Gemma3Processor(
        image_processor=tf.Gemma3ImageProcessor(size={"height": 48, "width": 48}),
        tokenizer=tokenizer,
        chat_template=template,
        image_seq_length=36,
    )
    windows = {"sliding_window": 20, "head_dim": 32, "query_pre_attn_scalar": 32}
    windows["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    config = tf.Gemma3Config(
        text_config=_TEXT | windows | _ends(tokenizer),
        vision_config=_VISION | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=36,
        **{f"{role}_index": getattr(tokenizer, f"{role}_id") for role in roles},
    )
    return config, processor, [*_WRAPPED, _OLD_TOWER]


def _qwen_audio(tf, _):
    """25 rows a second, for up to 30 seconds."""
    special = ["<|im_start|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
    tokenizer = _tokenizer(tf, special, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    mark = (
        "{% set seen.sounds = seen.sounds + 1 %}"
        "Audio {{ seen.sounds }}: <|audio_bos|><|AUDIO|><|audio_eos|>\n"
    )
    processor = tf.Qwen2AudioProcessor(
        feature_extractor=tf.WhisperFeatureExtractor(feature_size=16, return_attention_mask=True),
        tokenizer=tokenizer,
        chat_template=_chatml(_parts(audio=mark)),
    )
    config = tf.Qwen2AudioConfig(
        text_config=_TEXT | {"model_type": "qwen2"} | _ends(tokenizer),
        audio_config={
            "model_type": "qwen2_audio_encoder",
            "num_mel_bins": 16,
            "d_model": 32,
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 48,
        },
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return config, processor, _WRAPPED


def _ends(tokenizer):
    return {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")}


# To the names of a checkpoint that holds a whole causal model as `language_model`.
_WRAPPED = [
    (r"^model\.", ""),
    (r"^language_model\.(?!model\.|lm_head)", "language_model.model."),
    (r"^lm_head", "language_model.lm_head"),
]
_OLD_TOWER = r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."
