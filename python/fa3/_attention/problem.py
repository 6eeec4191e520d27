"""What the checks leave of a call: no tensors, and each option in one form."""

from typing import Any, NamedTuple

from .._base.checks import check_flag, check_same_device, check_tensor, check_writable
from .._base.dtypes import output_dtype
from .._base.plan import PlanBuilder
from .._base.rows import GROUP_ROWS, TILE_ROWS
from .._base.sizes import MAX_SMALL_DIM, MAX_VALUE_DIM, ceil_div
from .._base.spec import Operand, Spec, Tensors
from .inputs import Inputs, check_inputs
from .policies.bias import SQUARE
from .policies.scores import Scores, check_scores
from .policies.sequences import Sequences, check_lengths_covered, check_sequences
from .policies.visibility import Visibility, check_visibility
from .policies.weights import Weights, check_weights

MOST_PACKED_ROWS = 2**30
_FEWEST_BIAS_READS = 6  # of each element, for which a copy in squares pays


class Problem(NamedTuple):
    inputs: Inputs
    sequences: Sequences
    visibility: Visibility
    scores: Scores
    weights: Weights
    out: Spec | None  # as the caller has it
    needs_lse: bool
    deterministic: bool
    recomputes_row_terms: bool

    @property
    def runs_in_panels(self) -> bool:
        """Whatever the decode kernel does not take."""
        return self.inputs.has_large_heads or self.sequences.sparse

    @property
    def centred(self) -> tuple[bool, bool]:
        """Whether the quantiser may centre K, and V. Under dropout a row's weights do not add up to one."""
        return not self.scores.has_slope, not self.weights.dropout

    @property
    def is_empty(self) -> bool:
        """No query sees a key, so there is nothing to launch."""
        hides_everything = self.visibility.hides_everything or bool(self.scores.bias and 0 in self.scores.bias.shape)
        return self.inputs.are_empty or self.sequences.count == 0 or hides_everything

    @property
    def copies_bias(self) -> bool:
        """Whether the forward and the backward kernel read the bias in squares."""
        if self.scores.bias is None:
            return False
        batch, heads, queries, keys = self.scores.bias.values.shape
        is_shared = self.sequences.count * self.inputs.heads >= _FEWEST_BIAS_READS * batch * heads
        return is_shared and queries >= GROUP_ROWS and keys >= SQUARE

    @property
    def longest_queries(self) -> int:
        """In a ragged batch this may be wrong, so it only chooses kernels."""
        queries, bound = self.inputs.queries, self.sequences.longest_queries
        return max(queries if bound is None or self.sequences.batch_invariant else min(bound, queries), 1)

    @property
    def longest_row(self) -> int:
        """About the most keys that a query sees."""
        bound = self.sequences.longest_keys
        return self.visibility.most_keys_seen(self.inputs.keys if bound is None else bound)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.inputs.batch, self.inputs.heads, self.inputs.queries)[self.inputs.layout.ragged :]

    @property
    def packing(self) -> int:
        """How many query heads share the rows of a tile in the forward kernel: a KV head's whole group, or one."""
        queries, group = self.inputs.queries, self.inputs.group
        if group == 1 or queries * group > MOST_PACKED_ROWS:
            return 1
        if self.weights.dropout or self.copies_bias:  # both come in squares of one head's queries
            return 1
        # A tile would visit the blocks of all its heads. A paged request's bits must not depend on the batch's shape.
        if self.visibility.differs_by_head and (queries > GROUP_ROWS or self.sequences.paged):
            return 1
        fills_better = ceil_div(queries * group, TILE_ROWS) < 0.9 * group * ceil_div(queries, TILE_ROWS)
        # A packed tile spans fewer tokens, and so fewer hidden keys around a window or a diagonal.
        return group if self.sequences.listed or self.visibility.windowed or fills_better or self._packs_diagonal else 1

    @property
    def _packs_diagonal(self) -> bool:
        """The gain is small, so nothing may cost more: TMA must load the rows, and no hook read a head for each."""
        is_plain = not (self.visibility.masked or self.weights.quantizes or self.scores.switches()["score_mod"])
        return is_plain and self.visibility.window[1] == 0 and self.inputs.group.bit_count() == 1

    def prepared(self, builder: PlanBuilder) -> "Problem":
        """With what the policies read in the form that kernels take, which may take copies or launches."""
        sequences, visibility = self.sequences.prepared(builder), self.visibility.prepared(builder)
        return Problem(
            self.inputs, sequences, visibility, self.scores.prepared(builder), self.weights.prepared(builder), *self[5:]
        )

    def check_values(self, tensors: Tensors) -> None:
        """Of a ragged or paged call."""
        lengths = self.sequences.check_values(self.inputs, tensors, self.visibility.first_key)
        self.visibility.check_values(lengths)
        if self.scores.bias:
            check_lengths_covered("bias", self.scores.bias.shape[2:], lengths)

    def switches(self) -> dict[str, Any]:
        return self.sequences.switches() | self.visibility.switches() | self.scores.switches() | self.weights.switches()

    def fill(self, params: Any) -> None:
        self.sequences.fill(params, self.inputs)
        self.visibility.fill(params)
        self.scores.fill(params)
        self.weights.fill(params)


def check_call(call: Any) -> Problem:
    """Takes a Call that has Specs for tensors."""
    inputs = check_inputs(call)
    sequences = check_sequences(call, inputs)
    visibility, scores = check_visibility(call, inputs, sequences), check_scores(call, inputs, sequences)
    weights, deterministic = check_weights(call, inputs, sequences), check_flag("deterministic", call.deterministic)
    check_flag("precise_gradients", call.precise_gradients)
    tensors = (call.q, call.k, call.v, call.sinks, call.bias, *call.listed)
    differentiable = any(x is not None and x.requires_grad for x in tensors)
    needs_lse = check_flag("return_lse", call.return_lse) or differentiable
    if differentiable:
        check_differentiable(inputs, any(x is not None and x.requires_grad for x in (call.bias, *call.listed)))
    if call.out is not None:
        check_out(call.out, call.q, inputs.value_dim, differentiable)
    recomputes = call.recomputes_row_terms()
    return Problem(inputs, sequences, visibility, scores, weights, call.out, needs_lse, deterministic, recomputes)


def check_differentiable(inputs: Inputs, learns: bool) -> None:
    """`learns` is whether the bias or a tensor in a hook needs a gradient."""
    if inputs.head_dim > MAX_VALUE_DIM:
        raise NotImplementedError(
            f"q has head dim {inputs.head_dim}, but gradients need one of at most {MAX_VALUE_DIM}"
        )
    if learns and inputs.has_large_heads:
        raise NotImplementedError(
            f"bias or a tensor in score_mod requires a gradient, which needs head dims of at most {MAX_SMALL_DIM}"
        )


def check_out(out: Operand, q: Operand, value_dim: int, differentiable: bool) -> None:
    check_tensor("out", out)
    shape, dtypes = (*q.shape[:-1], value_dim), dict.fromkeys(output_dtype(q.dtype, half) for half in (False, True))
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have q's with v's head dim, {shape}")
    if out.dtype not in dtypes:
        raise TypeError(f"out has dtype {out.dtype}, but must be {' or '.join(map(str, dtypes))} for {q.dtype} inputs")
    check_same_device("out", out.device, q.device)
    if isinstance(out, Spec):  # a real one is written by copy_, which checks that
        check_writable("out", out.shape, out.strides)
    if differentiable:
        raise NotImplementedError("out is given, but an input requires a gradient; use the returned tensor instead")
