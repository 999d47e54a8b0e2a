from localrl.recipe.loading import is_overridden
from localrl.runtime.targets import resolve_target


def test_a_name_resolves_to_its_kind_and_its_run(tiny_run, tmp_path):
    (tmp_path / "check.json").write_text("{}")
    names = {
        "run": tiny_run,
        "adapter": tiny_run / "sft/adapter",
        "export": tmp_path,
        "gguf": tmp_path / "missing.gguf",
        "model": "a/b",
        "endpoint": "http://127.0.0.1:1/v1#m",
    }
    targets = {kind: resolve_target(name) for kind, name in names.items()}
    assert [target.kind for target in targets.values()] == list(names)
    assert [kind for kind, target in targets.items() if target.run] == ["run", "adapter"]
    assert (targets["endpoint"].name, targets["endpoint"].model) == ("http://127.0.0.1:1/v1", "m")


def test_an_override_is_matched_by_whole_names():
    assert is_overridden([" env.houses = 1"], "env") and is_overridden(["env={}"], "sft", "env")
    assert not is_overridden(["environment=1", "seed=env"], "env")
