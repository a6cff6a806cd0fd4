"""The model that benchmarks pretend to serve."""

from pathlib import Path

MODEL = "stoker-bench"
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The default tokenizer's own template ignores tools.
CHAT_TEMPLATE = Path(__file__).with_name("chatml.jinja")
