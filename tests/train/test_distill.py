"""On-policy distillation, and the curriculum."""

import json
from collections import Counter
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import localrl
from localrl.data.curriculum import in_stages, stages
from localrl.models.packing import segments
from localrl.records import Tokens
from localrl.runs.logs import read_metrics
from localrl.train import sft
from localrl.train.distill import trainer as distill
from localrl.train.distill.teacher import Teacher, binned_kl
from tests.support.models import gradient, perturb, relative_error, tuned_policy


def full_kl(student, teacher):
    return torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (student, teacher)))


@given(st.integers(0, 1000), st.floats(0.1, 30))
def test_the_binned_kl_rises_with_k_to_the_full_kl(seed, sharpness):
    logits = sharpness * torch.randn(2, 3, 12, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    by_k = torch.stack([binned_kl(*logits, top_k) for top_k in range(1, 14)])
    assert (by_k[0] >= -1e-9).all() and (by_k.diff(dim=0) >= -1e-9).all()
    for whole in by_k[-3:]:  # With one token left, its bin is that token.
        torch.testing.assert_close(whole, full_kl(*logits))


def test_the_last_bin_by_hand_and_for_a_confident_student():
    student, teacher = torch.tensor([[[0.5, 0.3, 0.2]], [[0.25, 0.05, 0.7]]]).log()
    assert binned_kl(student, teacher, 1).item() == pytest.approx(0.143841, abs=1e-5)
    sure = torch.tensor([[200.0, 0, 0]], requires_grad=True)
    binned_kl(sure, teacher, 1).backward()
    assert sure.grad.isfinite().all()


@pytest.mark.parametrize("share", [True, False])
def test_with_the_whole_vocabulary_the_loss_and_its_gradient_are_the_full_kls(random_models, share):
    student, teacher = (tuned_policy(random_models[name], share, quantization="none") for name in ("llama", "qwen3"))
    perturb(teacher, seed=1)
    pairs = [([5, 6, 7, 8], [9, 10, 11]), ([5, 6, 7, 8], [9, 12]), ([5, 6, 20], list(range(30, 110)))]
    kls = []
    for prompt, reply in pairs:
        own, other = (
            p.model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            for p in (student, teacher)
        )
        kls.append(full_kl(own, other.detach()))
    (expected := torch.cat(kls).mean()).backward()
    wanted, taught = gradient(student), Teacher(teacher, student)
    loss = taught.kl([segments([Tokens(0, *pair)])[0] for pair in pairs], taught.vocabulary, scale=1.0)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert relative_error(gradient(student), wanted) < 1e-3
    assert all(parameter.grad is None for parameter in teacher.model.parameters())


@pytest.fixture(scope="module")
def lesson(apprentice, tiny_recipe, tmp_path_factory):
    """A teacher that knows the household, and a student that is a damaged copy of it."""
    folder = tmp_path_factory.mktemp("student")
    student, generator = AutoModelForCausalLM.from_pretrained(apprentice), torch.Generator().manual_seed(0)
    for weight in student.model.layers.parameters():
        weight.data += 0.04 * torch.randn(weight.shape, generator=generator)
    student.save_pretrained(folder)
    AutoTokenizer.from_pretrained(apprentice).save_pretrained(folder)
    section = {"teacher": {"name": str(apprentice)}, "steps": 6, "tasks_per_step": 4, "test_tasks": 6}
    section |= {"learning_rate": 2e-3, "checkpoint_every": 2, "top_k": 16}
    return [f"model.name={folder}", "sft=null", "grpo=null", "eval.tasks=1", f"distill={json.dumps(section)}"]


def test_held_out_kl_falls_and_a_stopped_run_resumes_exactly(tiny_recipe, lesson, tmp_path, monkeypatch):
    whole = localrl.run(tiny_recipe, lesson, tmp_path / "whole")
    assert whole["distill"]["kl_after"] < 0.9 * whole["distill"]["kl_before"]
    assert list(whole["eval"]) == ["base", "distill"]

    step = distill.DistillTrainer._step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distill.DistillTrainer, "_step", lambda self, n: step(self, n) if n < 4 else stop())
        localrl.run(tiny_recipe, lesson, tmp_path / "broken")
    assert localrl.run(tiny_recipe, lesson, tmp_path / "broken")["distill"] == whole["distill"]
    first, second = (
        load_file(tmp_path / name / "distill/adapter/adapter_model.safetensors") for name in ("whole", "broken")
    )
    assert all(first[key].equal(second[key]) for key in first)
    assert [row["step"] for row in read_metrics(tmp_path / "broken/metrics.jsonl")] == [1, 2, 3, 4, 5, 6]


def stop():
    raise KeyboardInterrupt


def graded_rows(path, count):
    rows = [
        {
            "messages": [{"role": "user", "content": "go " * (n + 1)}, {"role": "assistant", "content": "desk"}],
            "localrl": {"demand": n},
        }
        for n in range(count)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_distillation_on_data_goes_from_easy_to_hard_between_sft_and_grpo(tiny_recipe, lesson, tmp_path, monkeypatch):
    lengths, kl = [], Teacher.kl

    def noting(self, sequences, top_k, scale):
        lengths.extend([fmean(one.trained[0] for one in sequences)] * (scale is not None))
        return kl(self, sequences, top_k, scale)

    monkeypatch.setattr(Teacher, "kl", noting)
    data = graded_rows(tmp_path / "rows.jsonl", 30)
    stages_around = ["sft={demonstrations: 4}", "grpo={steps: 1, tasks_per_step: 1, group_size: 2}"]
    summary = localrl.run(tiny_recipe, [*lesson, f"distill.data={data}", *stages_around], tmp_path / "run")
    assert fmean(lengths[:2]) < fmean(lengths[2:4]) < fmean(lengths[4:])
    assert list(summary["eval"]) == ["base", "sft", "distill", "grpo"]


def test_a_teacher_with_another_vocabulary_is_refused_before_any_training(tiny_recipe, random_models, tmp_path):
    with pytest.raises(localrl.InputError, match="another vocabulary"):
        localrl.run(tiny_recipe, [f"distill.teacher.name={random_models['llama']}"], tmp_path)
    assert not (tmp_path / "episodes").exists()


@pytest.mark.slow
def test_the_plan_counts_the_teacher(public_data):
    model = public_data / "models/Qwen3-8B"
    parts = localrl.plan("qwen3-8b-alfworld", [f"model.name={model}", f"distill.teacher.name={model}"])["parts"]
    assert parts["distill"]["teacher"] == parts["distill"]["weights"] > 5


@given(st.lists(st.floats(0, 4), min_size=1, max_size=60), st.floats(0, 0.9), st.integers(1, 200))
def test_stages_hold_each_example_once_and_keep_their_shares(demands, reserve, count):
    groups = stages(demands, reserve, 0)
    assert sorted(index for group in groups for index in group) == list(range(len(demands)))
    third = sorted(demands)[(len(demands) - 1) // 3]
    assert all(demands[index] <= third for index in groups[0])
    order, stage_of = in_stages(groups, count, 0), {index: n for n, group in enumerate(groups) for index in group}
    assert len(order) == count and [stage_of[index] for index in order] == sorted(stage_of[index] for index in order)
    for number, size in Counter(stage_of[index] for index in order).items():
        assert abs(size - count * len(groups[number]) / len(demands)) <= 1


def test_sft_follows_the_curriculum_and_saves_some_easy_examples(tiny_recipe, tmp_path, monkeypatch):
    seen, collate = [], sft.collate
    monkeypatch.setattr(
        sft, "collate", lambda rows, share: seen.extend(len(row.ids) for row in rows) or collate(rows, share)
    )
    section = {
        "data": str(graded_rows(tmp_path / "rows.jsonl", 30)),
        "batch_size": 2,
        "accumulation": 2,
        "curriculum": {},
    }
    localrl.run(tiny_recipe, [f"sft={json.dumps(section)}", "grpo=null", "eval=null"], tmp_path / "run")
    ranks = [sorted(seen).index(length) // 10 for length in seen]
    assert len(set(seen)) == len(seen) == 30
    assert [sorted(ranks[:8]), sorted(ranks[8:19]), sorted(ranks[19:])] == [[0] * 8, [0] + [1] * 10, [0] + [2] * 10]
