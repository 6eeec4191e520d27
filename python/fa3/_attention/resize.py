"""A server's batch has other numbers of tokens and of requests at every step. Batches of about one size share a plan.

That plan is made for the largest of them, and told the true numbers. So which of them comes first changes no bit.
"""

import torch

from .._base.memory import span
from .._base.operation import Planned
from .._base.plan import Buffer, LoadedPlan
from .._base.signature import FACTS, FIRST_FACT, Signature, changed
from .._base.sizes import ceil_div
from .call import Call
from .kernels.params import SCALE_FIELDS
from .kernels.unpage import unpaging_pays
from .problem import Problem

_MOST_EXACT_TOKENS, _MOST_TOKENS = 64, 2**20  # below the first, each number may have a kernel of its own
_BY_TOKEN = ("q", "q_tail", "out")
_BY_REQUEST = ("cu_seqlens_q", "page_table", "cache_seqlens", "causal_requests")
_DESCALES = ("q_descale", "k_descale", "v_descale")  # by request, if they have two axes


def _coarse(number: int, bits: int) -> int:
    """Rounded up to so many leading bits."""
    step = 1 << max(number.bit_length() - bits, 0)
    return ceil_div(number, step) * step


def _coarse_tokens(tokens: int) -> int:
    return tokens if tokens <= _MOST_EXACT_TOKENS else _coarse(tokens, 2)


def _coarse_requests(requests: int) -> int:
    return _coarse(requests, 3)


def enlarged(problem: Problem) -> Problem:
    """The largest batch that shares its plan, or the problem itself if it has a plan of its own."""
    inputs, sequences = problem.inputs, problem.sequences
    is_plain = sequences.paged and sequences.ragged and not problem.visibility.masked and not problem.scores.hook
    if not is_plain or inputs.queries > _MOST_TOKENS:
        return problem
    longest = sequences.longest_queries and _coarse_tokens(sequences.longest_queries)
    count, true_sizes = _coarse_requests(sequences.count), (inputs.queries, sequences.count)
    larger = problem._replace(
        inputs=inputs._replace(queries=_coarse_tokens(inputs.queries)),
        sequences=sequences._replace(count=count, longest_queries=longest, true_sizes=true_sizes),
    )
    return problem if unpaging_pays(larger) else larger  # that copy has a block for each request


def is_resizable(planned: Planned) -> bool:
    """Nothing else in its plan depends on the two numbers."""
    problem, plan, _ = planned
    if plan is None or enlarged(problem) is problem or plan.copies_back:
        return False
    sinks = problem.weights.sinks and problem.weights.sinks.number
    has_copies = any(buffer.source and buffer.source.number != sinks for buffer in plan.buffers)
    return not has_copies and (problem.out is None or problem.out.is_contiguous)


def family_of(signature: Signature, call: Call) -> Signature | None:
    """What all calls that share a plan have in common. Each tensor's first size is told from the one it must match."""
    q, table, longest, form = call.q, call.page_table, call.max_seqlen_q, signature[0]
    if call.kind != "paged" or call.cu_seqlens_q is None or not (longest is None or type(longest) is int):
        return None
    if not (isinstance(q, torch.Tensor) and isinstance(table, torch.Tensor) and q.ndim and table.ndim):
        return None
    tokens, requests, facts = q.shape[0], table.shape[0], list(signature)
    for at, name in zip(range(FIRST_FACT, len(facts), FACTS), form.names, strict=False):
        if (shape := facts[at]) and (
            name in _BY_TOKEN or name in _BY_REQUEST or (name in _DESCALES and len(shape) == 2)
        ):
            facts[at] = shape[0] - (tokens if name in _BY_TOKEN else requests), *shape[1:]
    facts[2] = form.settings(changed(call, max_seqlen_q=longest and _coarse_tokens(longest)))
    return *facts, _coarse_tokens(tokens), _coarse_requests(requests)


def resized(known: Planned, signature: Signature, call: Call) -> Planned:
    """The old Problem stays, of which a run on the GPU reads no size."""
    problem, plan, differentiable = known
    assert plan is not None and call.page_table is not None
    tokens, requests, buffers = call.q.shape[0], call.page_table.shape[0], list(plan.buffers)
    if problem.out is None:
        buffers[0] = buffers[0]._replace(shape=(tokens, *buffers[0].shape[1:]))
    if problem.needs_lse:
        buffers[problem.out is None] = Buffer((problem.inputs.heads, tokens), (tokens, 1), torch.float32)
    stages = tuple([stage.with_values(len(SCALE_FIELDS), (tokens, requests, requests)) for stage in plan.stages])
    places = range(FIRST_FACT, len(signature), FACTS) if problem.out else ()  # only `out` is checked for overlap
    spans = tuple([span(signature[at], signature[at + 1], signature[at + 2].itemsize) for at in places])
    return Planned(problem, LoadedPlan(tuple(buffers), stages, (), plan.results, spans, plan.device), differentiable)
