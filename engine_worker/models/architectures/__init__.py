"""Each architecture is its config: it says how its model departs from Llama, and `Decoder` builds that."""

from engine_worker.models.architectures.gemma3 import Gemma3, Gemma3Text
from engine_worker.models.architectures.mistral import Mistral
from engine_worker.models.architectures.phi3 import Phi3
from engine_worker.models.architectures.qwen import Qwen2, Qwen3
from engine_worker.models.config import ModelConfig

# By `model_type`.
ARCHITECTURES: dict[str, type[ModelConfig]] = {
    "llama": ModelConfig,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "phi3": Phi3,
    "gemma3_text": Gemma3Text,
    "gemma3": Gemma3,
}
