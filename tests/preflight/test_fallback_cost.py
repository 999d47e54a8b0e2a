import re

import pytest

from localrl import InputError
from localrl.chat.thoughts import keeps_history, preserve_thinking
from localrl.data.conversations import from_episode
from localrl.data.examples import tokenize
from localrl.harness.experience import Experience
from localrl.models.packing import pack, segments
from localrl.preflight.fallback_cost import plain_path_factors
from localrl.recipe.loading import load_recipe
from localrl.recipe.model import ModelSettings
from localrl.rollout.agents.expert import ExpertAgent
from localrl.runtime.loading import Runtime, load_chat
from tests.support.families import family_chat
from tests.support.models import family_tokenizer, random_model
from tests.support.playing import household_engine

pytestmark = pytest.mark.slow


def test_the_qwen3_5_recipe_trains_each_episode_as_one_sequence_with_a_template_that_its_adapter_keeps(tmp_path):
    recipe = load_recipe("qwen3.5-9b-alfworld")
    random_model("qwen3_5_text", family_tokenizer("qwen3.5"), tmp_path, hidden_size=8)
    chat, engine = load_chat(ModelSettings(name=str(tmp_path)), recipe.agent, False), household_engine()
    jobs = [(task, 0) for task in engine.spec.env.tasks("train")[:4]]
    talks = [from_episode(one, engine.spec) for one in engine.play(jobs, ExpertAgent(engine.spec), Experience())]

    def trained(chat, share):
        return sum(p.ids.size for one in tokenize(talks, chat, 8192) for p in pack(segments(one), 10**6, share))

    assert recipe.harness.window is None
    assert [len(segments(example)) for example in tokenize(talks, chat, 8192)] == [1] * 4
    assert trained(chat, share=False) <= trained(family_chat("qwen3"), share=True)
    assert trained(family_chat("qwen3.5"), share=False) > 2 * trained(chat, share=False)

    chat.tokenizer.save_pretrained(tmp_path / "adapter")
    plain = recipe.agent.model_copy(update={"preserve_thinking": False})
    assert not keeps_history(load_chat(ModelSettings(name=str(tmp_path)), plain, False))
    assert keeps_history(load_chat(ModelSettings(name=str(tmp_path), adapter=str(tmp_path / "adapter")), plain, False))


def test_a_template_that_cannot_be_made_to_keep_thoughts_is_refused():
    with pytest.raises(InputError, match=r"agent\.preserve_thinking"):
        preserve_thinking(family_chat("qwen3"))


def test_the_factors_follow_the_template_the_window_and_the_group():
    chat = family_chat("qwen3.5")
    assert plain_path_factors(chat, 1, None, 1)[:2] == (1, 1)
    assert 7 < plain_path_factors(chat, 1, None, 8).training < 8
    split = plain_path_factors(chat, 20, None, 1)
    assert split.training == pytest.approx(split.sampling)
    assert split.training > 10
    preserve_thinking(chat)
    assert plain_path_factors(chat, 20, None, 1).training == 1
    assert plain_path_factors(chat, 20, 2, 1).training > 2


@pytest.mark.parametrize("share", [True, False])
def test_a_run_on_the_plain_path_says_what_that_costs(tiny_recipe, capsys, share):
    with Runtime(load_recipe(tiny_recipe, [f"model.share_prefixes={share}"])) as runtime:
        assert runtime.policy.shares_prefixes == share
    factors = [float(found) for found in re.findall(r"([\d.]+)\s+times\s+the\s+tokens", capsys.readouterr().err)]
    assert [factor > 1 for factor in factors] == ([] if share else [True, True])
