"""Run by the engine's Python: a tiny Gemma 3 around the test model's tokenizer, with no weights.

Usage: make_vision_model.py MODEL_FOLDER NEW_FOLDER
"""

import sys

import transformers

source, folder = sys.argv[1:]
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role }}: "
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<start_of_image>' }}{% endfor %}{% endif %}\n"
    "{% endfor %}assistant:"
)
marks = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
tokenizer = transformers.AutoTokenizer.from_pretrained(
    source,
    add_bos_token=True,
    extra_special_tokens={f"{name}_token": text for name, text in marks.items()},
)
pictures = transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64})
tokenizer.chat_template = TEMPLATE
processor = transformers.Gemma3Processor(pictures, tokenizer, TEMPLATE, image_seq_length=256)
processor.save_pretrained(folder)

small = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
config = transformers.Gemma3Config(
    architectures=["Gemma3ForConditionalGeneration"],
    text_config=small
    | {
        "vocab_size": len(tokenizer),
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "max_position_embeddings": 4096,
        "sliding_window": 512,
    },
    vision_config=small
    | {"num_hidden_layers": 1, "image_size": 64, "patch_size": 4, "vision_use_head": False},
    mm_tokens_per_image=256,
    **{f"{name}_token_index": tokenizer.convert_tokens_to_ids(t) for name, t in marks.items()},
)
config.save_pretrained(folder)
