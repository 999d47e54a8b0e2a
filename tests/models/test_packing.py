from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from localrl.models import prefix_chunks
from localrl.models.logprobs import model_inputs
from localrl.models.packing import pack, segments
from localrl.records import Tokens

ids = st.lists(st.integers(0, 2), min_size=1, max_size=6)
batches = st.lists(st.tuples(ids, ids), min_size=1, max_size=7).map(
    lambda pairs: [segments([Tokens(0, prompt, reply)])[0] for prompt, reply in pairs]
)


def test_turns_merge_only_on_an_exact_prefix():
    first = Tokens.after([], [1, 2], [3, 4])
    second = Tokens.after([1, 2, 3, 4], [1, 2, 3, 4, 5], [6])
    third = Tokens.after([1, 2, 3, 4, 5, 6], [1, 2, 9, 5, 6], [7])
    found = [(s.ids.tolist(), s.trained.tolist(), list(s.turns)) for s in segments([first, second, third])]
    assert found == [([1, 2, 3, 4, 5, 6], [2, 3, 5], [0, 1]), ([1, 2, 9, 5, 6, 7], [5], [2])]


@given(batches, st.integers(1, 30), st.booleans(), st.booleans())
def test_each_target_sees_exactly_its_own_context(sequences, budget, share, one_target_each):
    members = []
    for packed in pack(sequences, budget, share, one_target_each):
        width = packed.ids.shape[1]
        mask = model_inputs(packed, torch.device("cpu")).get("attention_mask")
        visible = np.tri(width, dtype=bool) if mask is None else mask[0, 0].numpy()
        expected = [
            (sequences[i].ids[:at], sequences[i].ids[at]) for i in packed.members for at in sequences[i].trained
        ]
        for source, target, (context, token) in zip(packed.sources, packed.targets, expected, strict=True):
            row, column = divmod(source, width)
            assert packed.ids[row, visible[column]].tolist() == context.tolist()
            assert packed.positions[row, visible[column]].tolist() == list(range(len(context)))
            assert target == token
        assert packed.ids.size <= max(
            budget, *((1.25 if share else 1) * (len(sequences[i].ids) - 1) for i in packed.members)
        )
        assert not one_target_each or len(set(packed.sources)) == len(packed.sources)
        members += packed.members
    assert sorted(members) == list(range(len(sequences)))


def test_an_episode_longer_than_the_budget_still_shares_its_history():
    """Each turn is a branch, as when a template drops the think block of the turn before."""
    turns = [Tokens(100 * turn, [turn + 1] * 100 + [0] * 4, [turn + 1] * 6) for turn in range(70)]
    distinct = sum(len(turn.added) + len(turn.reply) for turn in turns)
    assert sum(packed.ids.size for packed in pack(segments(turns), 4096, share=True)) <= distinct


@given(batches)
def test_a_tree_holds_each_distinct_prefix_once(sequences):
    (tree,) = pack(sequences, 1000, share=True)
    assert tree.ids.size == len({tuple(s.ids[:end]) for s in sequences for end in range(1, len(s.ids))})


@given(batches, st.integers(1, 30), st.integers(1, 3))
def test_under_its_prefix_chunks_each_target_sees_exactly_its_own_context(sequences, budget, shortest):
    found = {}

    def visit(part, above):
        packed, ids = part.pack, part.pack.ids[0]
        mask = model_inputs(packed, torch.device("cpu")).get("attention_mask")
        assert mask is None or not part.branches
        visible = np.tri(len(ids), dtype=bool) if mask is None else mask[0, 0].numpy()
        for entry, source, target in zip(part.entries, packed.sources, packed.targets, strict=True):
            context = [*above, *ids[visible[source]]]
            assert entry not in found and packed.positions[0, source] == len(context) - 1
            found[entry] = [*context, target]
        for branch in part.branches:
            visit(branch, [*above, *ids])

    with patch.object(prefix_chunks, "_SHORTEST_PREFIX", shortest):
        parts = prefix_chunks.shared_chunks(sequences, budget)
    for part in parts:
        visit(part, [])
        assert part.held <= max(budget, *(1.25 * (len(sequence.ids) - 1) for sequence in sequences))
    assert [found[entry] for entry in sorted(found)] == [
        s.ids[: at + 1].tolist() for s in sequences for at in s.trained
    ]
    distinct = {tuple(sequence.ids[:end]) for sequence in sequences for end in range(1, len(sequence.ids))}
    assert shortest > 1 or sum(piece.pack.ids.size for part in parts for piece in part.walk()) == len(distinct)
