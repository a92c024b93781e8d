import pytest

from mdjax.config import Config
from mdjax.config_files import get_packaged_config_path, read_config, read_config_tables
from mdjax.errors import InputError
from mdjax.model.pipeline import Pipeline
from mdjax.system.settings_diagnostics import diff_settings

MINIMAL_CONFIG = '[[classifiers]]\nview = "whole"\n[committee]\n'


@pytest.mark.parametrize(
    "path", sorted(get_packaged_config_path("demo").parent.glob("*.toml")), ids=lambda path: path.stem
)
def test_packaged_config_round_trips_through_json(path):
    config = read_config(path)
    assert hash(Pipeline(config)) == hash(Pipeline(Config.model_validate_json(config.model_dump_json())))


def test_paper_config_matches_published_hyperparameters():
    config = read_config(get_packaged_config_path("paper"))
    assert (config.segmenter.size, config.segmenter.learning_rate) == ((192, 256), 3e-3)
    assert {
        (classifier.backbone, classifier.hidden, classifier.learning_rate, classifier.size)
        for classifier in config.classifiers
    } == {("densenet201", (4096, 4096), 1e-5, 256)}
    assert (len(config.classifiers), config.committee.hidden, config.committee.dropout) == (5, (128, 64, 32), 0.1)


def test_classifier_overrides_every_classifier_in_file_with_bom_and_crlf(tmp_path):
    text = '[every_classifier]\nsize = 64\nepochs = 3\n[[classifiers]]\nview = "border"\nepochs = 5\n' + MINIMAL_CONFIG
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    classifiers = read_config(tmp_path / "c.toml").classifiers
    assert [(classifier.name, classifier.size, classifier.epochs) for classifier in classifiers] == [
        ("border", 64, 5),
        ("whole", 64, 3),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_CONFIG + "lerning_rate = 1", "committee.lerning_rate: unknown key"),
        (MINIMAL_CONFIG + "dropout = 2", "committee.dropout: Input should be less than 1"),
        (MINIMAL_CONFIG + "bias = nan", "committee.bias"),
        (MINIMAL_CONFIG + "[trees]", "either"),
        (MINIMAL_CONFIG + "[report]\nsamples = 1000000", "report.samples: Input should be less than or equal to 1000"),
        (MINIMAL_CONFIG + '[[classifiers]]\nview = "whole"', "need distinct names"),
        (MINIMAL_CONFIG + '[[classifiers]]\nview = "border"\nbackbone = "vgg16"', "needs weights"),
        (MINIMAL_CONFIG + "[segmenter]\nsize = [100, 100]", "multiples of 32"),
        (MINIMAL_CONFIG + '[every_classifier]\nrank = 4\nfrozen_stages = "all"', "rank needs stages to tune"),
        (MINIMAL_CONFIG + "[every_classifier]\npooled_stages = 2", "pooled_stages needs"),
        (MINIMAL_CONFIG + '[every_classifier]\npenalty = 1\nfrozen_stages = "all"', "penalty needs"),
        (MINIMAL_CONFIG + 'inputs = "logits"\n[[classifiers]]\nview = "border"\ntarget = "veil"', "has no vote"),
        (MINIMAL_CONFIG + '[every_classifier]\nalso_train_on = ["crop"]', '"crop", the view of no classifier'),
        (
            '[[classifiers]]\nview = "crop"\ntarget = "veil"\nalso_train_on = ["crop"]\n' + MINIMAL_CONFIG,
            "no classifier with",
        ),
        ("every_classifier = 3\n" + MINIMAL_CONFIG, r"one \[every_classifier\] table"),
        ("[committee", "not a TOML file"),
    ],
)
def test_invalid_config_raises_one_line_with_file_name(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=f"bad.toml: .*{message}") as error:
        read_config(tmp_path / "bad.toml")
    assert "\n" not in str(error.value)


def test_read_config_tables_prefers_file_then_subdirectory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "experiment" in read_config_tables("cpu", "experiments") and "experiment" not in read_config_tables("cpu")
    assert read_config_tables("best", "experiments") == read_config_tables("best")
    with pytest.raises(InputError, match=r"^missing: cannot read this config: No such file"):
        read_config_tables("missing", "experiments")
    (tmp_path / "cpu").write_text("seed = 1")
    assert read_config_tables("cpu", "experiments") == {"seed": 1}


def test_diff_settings_lists_changed_added_and_removed_leaves():
    stored = {"removed": 1, "fit": {"epochs": 2, "size": [8, 8], "guide": None}}
    current = {"fit": {"epochs": 3, "size": (8, 8)}, "added": {"rank": 0}}
    expected = [("added/rank", (None, 0)), ("fit/epochs", (2, 3)), ("removed", (1, None))]
    assert list(diff_settings(stored, current).items()) == expected
