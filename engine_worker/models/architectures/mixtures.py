"""The fields that mixtures of experts have in common."""

from typing import Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from engine_worker.kernels.mixture import Routing
from engine_worker.models.architectures.base import Architecture
from engine_worker.models.blocks import Experts, GatedMlp, Scope


class MixtureOfExperts(Architecture):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: PositiveInt

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts, self.num_experts_per_tok)

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        routing = self.routing
        size, rest = divmod(routing.experts, routing.groups)
        if rest or routing.top_groups > routing.groups or (routing.groups > 1 and size < 2):
            raise ValueError("n_group must be at least topk_group, and divide the experts into groups of 2 or more")
        if routing.top_k > (most := size * routing.top_groups):
            raise ValueError(f"num_experts_per_tok is {routing.top_k}, but a token has only {most} to choose from")
        return self


class SigmoidExperts(MixtureOfExperts):
    """DeepSeek-V3's: a few dense layers first, then sigmoid scores, groups of experts, and shared experts."""

    moe_intermediate_size: PositiveInt = Field(multiple_of=32)
    n_shared_experts: NonNegativeInt = 1
    first_k_dense_replace: NonNegativeInt
    n_group: PositiveInt
    topk_group: PositiveInt
    routed_scaling_factor: PositiveFloat
    norm_topk_prob: bool | None = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    @property
    def routing(self) -> Routing:
        weighing = bool(self.norm_topk_prob), self.routed_scaling_factor
        return Routing(self.num_experts, self.num_experts_per_tok, "sigmoid", *weighing, self.n_group, self.topk_group)

    def mlp(self, at: Scope) -> GatedMlp | Experts:
        if at.layer < self.first_k_dense_replace:
            return GatedMlp(at, self.intermediate_size, self.hidden_act)
        width = self.moe_intermediate_size * self.n_shared_experts
        shared = GatedMlp(at / "shared_experts", width, self.hidden_act) if width else None
        return Experts(at, self.routing, self.moe_intermediate_size, self.hidden_act, shared=shared)
