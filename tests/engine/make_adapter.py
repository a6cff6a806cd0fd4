"""Write random LoRA adapters in peft's layout: make_adapter.py MODEL FOLDER...

It runs in the engine's environment, which has torch.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

RANK = 4
# Large enough to change greedy text, and small enough to leave it words.
SCALE = 0.16

config = json.loads(Path(sys.argv[1], "config.json").read_text())
hidden = config["hidden_size"]
shared = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
widths = {"q_proj": hidden, "k_proj": shared, "v_proj": shared, "o_proj": hidden}
about = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(widths)}

for seed, folder in enumerate(map(Path, sys.argv[2:]), 1):
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{half}.weight": (
            torch.randn(shape) * SCALE
        )
        for layer in range(config["num_hidden_layers"])
        for name, width in widths.items()
        for half, shape in (("A", (RANK, hidden)), ("B", (width, RANK)))
    }
    folder.mkdir(parents=True)
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(about))
