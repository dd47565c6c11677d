"""What the released manual documents. Names, flags and settings may be added, and none may vanish."""

import pytest

import pcformer
from tests.release import cases

MANUAL = cases.read(cases.HERE / "manual.json")
# Defaults that were changed on purpose since the release, with their new values.
NEW_DEFAULTS = {}


def test_every_name_is_there_and_takes_its_parameters():
    found = cases.documented()
    for name, then in MANUAL["names"].items():
        assert name in found
        if then:
            now = cases.parameters(found[name])
            assert now["positional"][: len(then["positional"])] == then["positional"], name
            assert set(then["keyword"]) <= {*now["positional"], *now["keyword"]}, name


@pytest.mark.parametrize("command", MANUAL["commands"])
def test_a_command_has_all_its_flags(command):
    assert set(MANUAL["commands"][command].split()) <= set(cases.flags(command))


def test_every_setting_is_accepted_and_keeps_its_default():
    pcformer.load_config(overrides=MANUAL["settings"])
    defaults = cases.defaults()
    assert {key: defaults[key] for key in MANUAL["settings"]} == MANUAL["settings"] | NEW_DEFAULTS
