import pytest

from egowatch.config.settings import Settings, dump_options, load_settings, read_config
from egowatch.config.units import Duration
from egowatch.errors import EgowatchError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alert_buget": "1/1d"}, "did you mean 'alert_budget'"),
        ({"slice": "5"}, "--slice: '5' is not a duration"),
        ({"slice": "0"}, "--slice must be longer than 0"),
        ({"alert_budget": "200"}, "--alert-budget: '200' is not a budget"),
        ({"alert_budget": "200/5"}, "'200/5' is not a budget"),
        ({"alert_budget": "200/.5d"}, "'.5d' is not a duration"),
        ({"alert_budget": f"{10**30}/1d"}, "is not a budget"),
        ({"detector": "forest"}, "--detector: .*'forest'.*trees"),
        ({"segment": "30d", "segments": 5}, "not both"),
        ({"segments": 10**12}, "--segments: .*10000"),
        ({"disk_retention": "1d"}, "requires a --retention"),
        ({"ignore": ["memo", 7]}, "^--ignore: Expected `str`, got `int`"),
        ({"seed": 1, "feature_noise": 11}, "^--feature-noise: "),
        ({"edges_topic": "a", "alerts_topic": "a"}, "two purposes: edges and alerts$"),
    ],
)
def test_error_for_an_invalid_setting_names_the_cause(options, message):
    with pytest.raises(EgowatchError, match=message):
        load_settings(options)


def test_options_override_the_config_file(tmp_path):
    config_path = tmp_path / "egowatch.toml"
    config_path.write_text(
        'slice = "1h"\nlabel-delay = "7d"\nignore = "memo"\n[map]\nsrc = "From"\n'
    )
    settings = load_settings(read_config(config_path), slice="2h", label_delay=None)
    assert (str(settings.pipeline.slice), str(settings.pipeline.label_delay)) == ("2h", "7d")
    assert (settings.reading.map, settings.reading.ignore) == (("src=From",), ("memo",))


def test_default_segment_is_the_longer_of_30_days_and_30_slices():
    lengths = [load_settings(slice=width).pipeline.segment_length for width in ("1s", "14d")]
    assert lengths == [Duration.parse("30d"), Duration.parse("420d")]


def test_setting_names_are_unique_and_options_round_trip():
    settings = load_settings(retention="9d")
    groups = [getattr(settings, name) for name in Settings.__struct_fields__]
    options = dump_options(*groups)
    assert len(options) == sum(len(group.__struct_fields__) for group in groups)
    assert load_settings(options).pipeline == settings.pipeline


@pytest.mark.parametrize("name", ["out", "model", "overwrite"])
def test_non_setting_option_in_a_config_file_is_an_error(tmp_path, name):
    (config_path := tmp_path / "egowatch.toml").write_text(f'{name} = "run"')
    with pytest.raises(EgowatchError, match=f"there is no setting '{name}'"):
        read_config(config_path)
