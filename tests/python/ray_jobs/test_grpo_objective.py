import itertools
import math
import random

import objective
import pytest
import task
import torch
from settings import Settings

from . import reference


@pytest.mark.parametrize("replies", [1, 2, 3, 16])
def test_advantages_equal_the_reference(replies):
    draw = random.Random(replies)
    groups = [[draw.choice(values) for _ in range(replies)] for values in [[0, 1], [0, 1 / 3, 2 / 3, 1]] * 20]
    # Where the others agree, their deviation is zero, even if their sum is rounded.
    for usual in (0, 0.1, 1 / 3, 2 / 3, 1):
        groups += [[usual] * replies, [1] + [usual] * (replies - 1)]
    rewards = torch.tensor(groups, dtype=torch.float32)
    expected = torch.tensor([reference.advantages(group) for group in rewards.tolist()])
    torch.testing.assert_close(objective.advantages(rewards), expected)


def test_advantages_of_a_lone_success():
    failure = -(1 / 3) / (math.sqrt(1 / 3) + 1e-6)
    assert objective.advantages(torch.tensor([[1.0, 0, 0, 0]]))[0].tolist() == pytest.approx([1, *[failure] * 3])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (Settings(), {}),
        (Settings(ratio_clip_min=0.1, ratio_clip_max=0.28, kl_penalty=0.5), {"low": 0.1, "high": 0.28, "beta": 0.5}),
        (Settings(ratio_clip_c=3), {"cap": 3}),
        (Settings(importance_correction=True), {"correct": True}),
    ],
)
def test_losses_and_their_gradients_equal_the_reference(settings, options):
    draw = random.Random(1)
    tokens = []
    for step, gap, advantage in itertools.product([0, 0.1, 0.3, 2], [0.5, 5, 15, 1000], [-1, 0, 1] * 10):
        cur = -draw.expovariate(0.5)
        prev = cur + draw.gauss(0, step)
        tokens.append((cur, prev, prev + draw.gauss(0, 0.2), cur + draw.gauss(0, gap), advantage * draw.random()))
    cur, *others = torch.tensor(tokens, dtype=torch.float64).T.clone()
    cur = cur.clone().requires_grad_()
    losses, _ = objective.token_losses(cur, *others, settings)
    losses.sum().backward()
    expected = torch.tensor([reference.token_loss(*token, **options) for token in tokens], dtype=torch.float64)
    torch.testing.assert_close(losses, expected[:, 0])
    torch.testing.assert_close(cur.grad, expected[:, 1])


def test_mismatches():
    gen, prev = torch.tensor([[0.5, 0.1, 0.3], [0.25, 0.2, 0.3]], dtype=torch.float64).log()
    got = {name: values.tolist() for name, values in objective.mismatches(gen, prev).items()}
    halved, doubled = 0.5 - 1 + math.log(2), 2 - 1 - math.log(2)
    both = (2 / 3 - 1 - math.log(2 / 3) + 4 / 3 - 1 - math.log(4 / 3)) / 2
    assert got == {
        "token_mult_prob_error": pytest.approx([2, 2, 1]),
        "gen_kl_error": pytest.approx([halved, doubled, 0]),
        "policy_kl_error": pytest.approx([doubled, halved, 0]),
        "js_divergence_error": pytest.approx([both, both, 0]),
    }


def test_no_constant_reply_scores_over_three_tenths():
    every_reply = {task.decode(ids) for ids in itertools.product(range(len(task.ALPHABET)), repeat=task.MAX_REPLY)}
    assert len(every_reply) == 1 + 12 + 12**2 + 12**3
    best = max(sum(task.reward(prompt, reply) for prompt in task.PROMPTS) for reply in every_reply) / len(task.PROMPTS)
    assert best == pytest.approx(task.best_constant_reward())
    assert best < 0.3


def test_only_the_product_earns_the_whole_reward():
    replies = ["56.", "567", "5.", "57.", "65.", "."]
    assert [task.reward("7*8=", reply) for reply in replies] == [1, 2 / 3, 1 / 3, 1 / 3, 0, 0]
    for a, b in itertools.product(range(2, 10), repeat=2):
        assert [n for n in range(100) if task.reward(f"{a}*{b}=", task.decode(task.encode(f"{n}."))) == 1] == [a * b]
