"""The record that says all that nf4fuse knows of a family. Its defaults are Llama's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .builder import Builder, ModelBuilder, Value

Arguments = dict[str, Any]  # of one call of a module's forward, by name


def _attention_dropout(module: Any) -> float:
    return float(module.attention_dropout) if module.training else 0.0


class SharedKeys(NamedTuple):
    """How some attention modules, which have no K and V, read those of an earlier one."""

    argument: str  # of forward: a mapping from a group to its keys and values
    group: str  # an attribute, like the next two
    reads: str
    stores: str


class AttentionModule(NamedTuple):
    """Where the attention module has its parts. Strings name its children and attributes."""

    # Of its forward, with "cache" for any name of the cache. Other parameters mean other code.
    parameters: str = "hidden_states position_embeddings attention_mask cache"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # where the last is None, K serves as V
    layout: str = "concat"  # of a single weight: see `fused_qkv`
    out: str = "o_proj"
    head_dim: str = "head_dim"
    scale: str = "scaling"
    clip: str | None = None
    softcap: str | None = None
    sinks: str | None = None
    norms: tuple[str, ...] = ()  # of q, k and v, where the module has them
    has_gate: bool = (
        False  # each head of Q has a second half, whose sigmoid gates that head's result
    )
    shared_keys: SharedKeys | None = None
    is_always_eager: bool = False  # it takes no attention function, such as flash attention
    mask_hides: bool = False  # True in its mask means hidden
    dropout: Callable[[Any], float] = _attention_dropout
    # What its forward does after the output projection. The block's function says so too.
    after: Callable[[Any, Arguments, Tensor], Tensor] | None = None
    why_not: Callable[[Any], str | None] = lambda module: None  # a setting that no op computes

    @property
    def fits_public_ops(self) -> bool:
        return not (self.sinks or self.has_gate or self.shared_keys)

    def reads_shared_keys(self, module: Any) -> bool:
        return bool(self.shared_keys and getattr(module, self.shared_keys.reads))

    def layers(self, module: Any) -> tuple[str, ...]:
        """Those of `qkv` that this module has."""
        if self.reads_shared_keys(module):
            return self.qkv[:1]
        has_no_v = len(self.qkv) == 3 and vars(module).get(self.qkv[2], True) is None
        return self.qkv[:2] if has_no_v else self.qkv


class RMSNorm(NamedTuple):
    offset: float = 0.0  # what it adds to its weight
    rounds_once: bool = False  # it multiplies by its weight in float32
    prefix: str | None = None  # of its class's name, if that is not the family's


class Rotary(NamedTuple):
    """How attention uses the tables of the model's `rotary_emb`, which hold all rope scaling."""

    applies: Callable[[Any], bool] = lambda module: True  # to that attention module
    sin_first: bool = False
    doubled: bool = True  # the tables hold every angle twice
    interleaved: bool = False
    by_layer_type: bool = False
    axes: int = 1  # of a position. A token of text has the same one on each.
    # What the queries are multiplied by, [B, T, 1], given the module and their positions.
    query_factors: Callable[[Any, Tensor], Tensor] | None = None

    def tables(self, module: Any, embeddings: Any) -> tuple[Tensor, Tensor] | None:
        """The cos and sin among the position embeddings, or None if the module rotates nothing."""
        if not self.applies(module):
            return None
        cos, sin = embeddings[::-1] if self.sin_first else embeddings
        return (cos, sin) if cos.shape[-1] > 1 else None


class AlibiTerms(NamedTuple):
    """A model's ALiBi, in the fields of backends.program.Attention."""

    slopes: Tensor | None = None
    bias: Tensor | None = None


class Alibi(NamedTuple):
    # For the engine. Given the text model, a count of positions and a tensor like its values.
    of_model: Callable[[Any, int, Tensor], AlibiTerms]
    # What a call adds to the scores, besides its mask. Given the module and the count of keys.
    of_call: Callable[[Any, Arguments, int], Tensor | None] = lambda *_: None


class LogitTransform(NamedTuple):
    """What follows the head: a division, and then a softcap."""

    divisor: float = 1.0
    softcap: float | None = None


def _embed(b: ModelBuilder, model: Any) -> Value:
    return b.embed(model.get_input_embeddings())


class Family(NamedTuple):
    folder: str  # in transformers.models
    prefix: str  # of its classes' names
    block: Callable[[Builder, Any, Value], Value]
    block_suffix: str = "DecoderLayer"
    returns_pair: bool = False  # the attention weights follow a block's output
    norm: RMSNorm = RMSNorm()
    is_recurrent: bool = False  # some blocks have a Gated DeltaNet in place of attention
    can_be_split: bool = True  # by tensor parallelism

    attention: AttentionModule = AttentionModule()
    rotary: Rotary | None = Rotary()
    alibi: Alibi | None = None
    window: Callable[[Any, int], int | None] | None = None  # given the config and a block's index

    # Of the whole model.
    text_class: str | None = "{prefix}ForCausalLM"
    multimodal_class: str | None = None  # its base model has the blocks in `language_model`
    # Given that class's config: the ids that it embeds as others when it has no media.
    aliases: Callable[[Any], dict[int, int]] = lambda config: {}
    embed: Callable[[ModelBuilder, Any], Value] = _embed
    # Given the text model and the embeddings: each block's second input side by side, if any.
    layer_inputs: Callable[[ModelBuilder, Any, Value], Value | None] = lambda *_: None
    blocks: str = "layers"
    final_norm: str = "norm"
    logits: Callable[[Any], LogitTransform] = lambda config: LogitTransform()

    @property
    def home(self) -> str:
        """The name of the module that has its code."""
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    @property
    def attention_class(self) -> str:
        return f"{self.prefix}Attention"

    @property
    def block_class(self) -> str:
        return f"{self.prefix}{self.block_suffix}"

    @property
    def norm_class(self) -> str:
        return f"{self.norm.prefix or self.prefix}RMSNorm"

    @property
    def causal_classes(self) -> list[str]:
        names = filter(None, (self.text_class, self.multimodal_class))
        return [name.format(prefix=self.prefix) for name in names]


def window_of_model(config: Any, index: int) -> int | None:
    return config.sliding_window or None


def window_by_layer_type(config: Any, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
