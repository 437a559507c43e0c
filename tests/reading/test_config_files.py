import pytest

from distrec.config.resolve import dump_config, parse_assignments, resolve_config
from distrec.core.errors import InputError

SETTINGS = "epochs: 5\nrefit: false\nengine: local\nexclude_seen: true\noptimiser:\n  learning_rate: 0.001\n"
VARIANTS = {
    "bom-crlf": "\ufeff" + SETTINGS.replace("\n", "\r\n"),
    "utf-16": SETTINGS.encode("utf-16"),
    "capitals": SETTINGS.replace("false", "FALSE").replace("local", "Local").replace("true", "Yes"),
    "exponent": SETTINGS.replace("0.001", "1e-3"),
    "dotted": SETTINGS.replace(":\n  ", "."),
    "empty-section": SETTINGS + "split:\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_same_config(write_file, name):
    expected = {"epochs": 5, "refit": False, "engine": "local", "exclude_seen": True, "optimiser.learning_rate": 0.001}
    assert resolve_config("mabsrec", write_file(VARIANTS[name], "c.yaml")) == resolve_config("mabsrec", expected)


def test_values_mean_what_they_do_on_the_command_line(write_file):
    pairs = {"epochs": "010", "columns.item_id": "No", "columns.user_id": "1.10", "out": "2024-01-01"}
    pairs["events.targets"] = "[on, 007]"
    config = resolve_config(
        "mabsrec", write_file("".join(f"{key}: {value}\n" for key, value in pairs.items()), "c.yaml")
    )
    assert config == resolve_config(
        "mabsrec", None, parse_assignments(f"{key}={value}" for key, value in pairs.items())
    )
    assert (config.epochs, config.out, config.events.targets) == (10, "2024-01-01", ("on", "007"))
    assert (config.columns.item_id, config.columns.user_id) == ("No", "1.10")
    assert resolve_config("mabsrec", write_file(dump_config(config), "again.yaml")) == config


def test_an_unquoted_time_format_gets_its_fix(write_file):
    with pytest.raises(InputError, match=r"c.yaml, line 2: .* in quotes"):
        resolve_config("mabsrec", write_file("read:\n  time_format: %d/%m/%Y\n", "c.yaml"))
