"""Recipes that would fill the memory are refused first."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from localrl import InputError
from localrl.recipe import yaml_io
from localrl.recipe.loading import load_recipe
from localrl.recipe.schema import Recipe
from localrl.recipe.section import all_settings, sections_in
from tests.support.commands import in_new_process

CAPS = (
    "import resource\n"
    "resource.setrlimit(resource.RLIMIT_CPU, (10, 10))\n"
    "resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
)
START = "model: {name: a/b}\nenv: {name: household}\nsft:\n  demonstrations:\n"


def doubling(form):
    return START + "    - &n0 {a: 1}\n" + "".join(f"    - &n{n + 1} {form.replace('@', f'*n{n}')}\n" for n in range(60))


FILES = {
    "lists.yaml": (doubling("[@, @]"), "aliases"),
    "merges.yaml": (doubling("{<<: [@, @], b: @, c: @}"), "aliases"),
    "text.yaml": (START + f"    - &t {'x' * 200_000}\n" + "    - *t\n" * 5000, "aliases"),
    "itself.yaml": (START + "    &self [*self]\n", "aliases"),
    "values.yaml": (START + "    [" + "1," * 200_000 + "]", "values"),
    "deep.yaml": (START + "    " + "[" * 400_000, "nested"),
    "keys.yaml": (START + "".join(f"  key{n}: 1\n" for n in range(4900)), "more mistakes"),
}


def refusal_under_caps(*arguments):
    result = in_new_process("run", *arguments, prelude=CAPS)
    assert result.returncode == 2 and len(result.stderr) < 10_000, result.stderr[-500:]
    return result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_file_that_explodes_is_refused_under_caps(tmp_path, name):
    text, cause = FILES[name]
    (tmp_path / name).write_text(text)
    assert cause in refusal_under_caps(tmp_path / name, "--out", tmp_path / "out")


@pytest.mark.slow
def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.write(START.encode())
        file.truncate(4 * 2**30)
    (tmp_path / "packed.yaml.gz").write_bytes(gzip.compress(b"#" * 2**24) * 128)
    for name in ("huge.yaml", "packed.yaml.gz"):
        assert "characters" in refusal_under_caps(tmp_path / name, "--out", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [["grpo.group_size=100000000"], ["grpo.group_size=4000", "grpo.tasks_per_step=4000"]]
)
def test_too_many_rollouts_are_refused_under_caps(tmp_path, overrides):
    refusal = refusal_under_caps("quickstart", *overrides, "--out", tmp_path / "out")
    assert "grpo.group_size" in refusal and "over the limit" in refusal
    assert not (tmp_path / "out").exists()


def test_every_count_has_a_limit_and_no_seed_has_ours():
    kinds = {Recipe, *(kind for _, field in all_settings(Recipe) for kind in sections_in(field.annotation))}
    fields = [
        (k, name) for k in kinds for name, field in k.model_fields.items() if field.annotation in (int, int | None)
    ]
    assert len(fields) > 70
    for kind, name in fields:
        try:
            kind.model_validate({name: 10**8})
            refused = False
        except ValidationError as error:
            refused = any(detail["loc"] == (name,) for detail in error.errors())
        assert refused == (name != "seed"), (kind, name)


@pytest.mark.parametrize(
    "override",
    [
        "sft.epochs=1e9",
        "eval.tasks=100000000",
        "eval.harnesses={many: {attempts: {retries: 100000}}}",
        "distill={teacher: {name: a/b}, steps: 1000000, tasks_per_step: 1000}",
    ],
)
def test_counts_in_other_forms_have_limits_too(override):
    with pytest.raises(InputError, match="over the limit"):
        load_recipe("quickstart", [override])


def test_large_real_uses_are_well_inside():
    large = ["grpo.group_size=64", "grpo.tasks_per_step=512", "grpo.steps=1000000", "model.max_length=1048576"]
    large += ["model.lora_rank=512", "sft.demonstrations=200000", "agent.parallel=1024", "env.seed=202601011200"]
    assert load_recipe("quickstart", large).grpo.group_size == 64


@pytest.mark.slow
@given(st.integers(1, 100), st.integers(0, 300))
def test_aliases_count_as_what_they_stand_for(length, copies):
    text = f"[&a [{'1, ' * length}], {'*a, ' * copies}]"
    if 1 + (length + 1) * (copies + 1) <= 10_000:
        assert yaml_io.parse(text, "text") == [[1] * length] * (copies + 1)
    else:
        with pytest.raises(InputError, match="aliases"):
            yaml_io.parse(text, "text")
