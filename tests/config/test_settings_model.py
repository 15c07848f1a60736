"""The one model of the settings, and what is made from it."""

import pickle
from dataclasses import FrozenInstanceError, asdict, replace
from pathlib import Path

import msgspec
import pytest
from scenarios import CHECKOUT

from harness.config import SETTING_NAMES, check_settings, read_config
from harness.core.errors import UsageError
from harness.core.settings import RUN_WIDE, Settings
from harness.service.limits import Limits
from harness.service.openapi import describe


def test_the_default_config_holds_every_default():
    assert read_config(CHECKOUT / "configs/default.yaml") == asdict(Settings())


def test_settings_travel_in_messages_and_are_checked_there():
    settings = replace(Settings(), atol={"float16": 0.5}, rtol=0.1, domain={"x": [0.0, 1e308]}, ray="h:1")
    assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(msgspec.ValidationError, match="trials"):
        msgspec.json.decode(b'{"trials": 0}', type=Settings)
    with pytest.raises(FrozenInstanceError):
        settings.seed = 1


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("seed", " +1e2 ", 100),
        ("timeout", ".5", 0.5),
        ("timeout", 3, 3.0),
        ("dtype", "Torch.Half", "float16"),
        ("precision", "TF32", "tf32"),
        ("stress", " FALSE", False),
        ("device", "CUDA: 0, 1", "cuda:0,1"),
        ("ray", "LOCAL", "local"),
        ("ray", "Head:6379", "Head:6379"),
        ("baselines", ("a", "b"), ["a", "b"]),
        ("baselines", None, []),
        ("readable", Path("/data"), ["/data"]),
        ("atol", {"BF16": "1e-2"}, {"bfloat16": 0.01}),
        ("domain", {0: (None, float("inf"))}, {"0": [-1e308, 1e308]}),
    ],
)
def test_other_spellings(name, given, read):
    assert repr(check_settings({name: given}, "here")[name]) == repr(read)


@pytest.mark.parametrize(
    ("name", "given", "fix"),
    [
        ("jobs", 0, "Give a whole number from 1 to 1024, or null."),
        ("stress", 1, "Give true or false."),
        ("mode", "test", "Give one of eval, train."),
        ("ray", "head:65536", "HOST:PORT"),
        ("baselines", [1], "Give a list of names."),
        ("domain", {"x": [1, 0]}, "Give ranges by input name"),
    ],
)
def test_a_refusal_says_what_the_model_accepts(name, given, fix):
    with pytest.raises(UsageError, match=f"here: {name} cannot be") as caught:
        check_settings({name: given}, "here")
    assert fix in caught.value.hint


def test_the_service_describes_a_jobs_settings_from_the_model():
    schema = describe(Limits(8, 500, 60))["components"]["schemas"]["Settings"]
    described = schema["properties"]
    assert described.keys() == set(SETTING_NAMES) - set(RUN_WIDE) and not schema["required"]
    assert (described["trials"]["maximum"], described["timeout"]["maximum"]) == (1000, 500)
    assert described["mode"]["enum"] == ["eval", "train"]
    assert all(each["description"] and "default" not in each for each in described.values())
