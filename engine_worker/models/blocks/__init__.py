"""The blocks that architectures are made of."""

from engine_worker.models.blocks.attention import Attention
from engine_worker.models.blocks.block import Scope
from engine_worker.models.blocks.experts import Experts
from engine_worker.models.blocks.mlp import GatedMlp
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.residual import Residual
from engine_worker.models.blocks.rope import RopeConfig
from engine_worker.models.blocks.vocabulary import Embedding, OutputHead

__all__ = ["Attention", "Embedding", "Experts", "GatedMlp", "OutputHead", "Residual", "RmsNorm", "RopeConfig", "Scope"]
