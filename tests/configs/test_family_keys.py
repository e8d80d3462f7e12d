import pytest

import psenet
from psenet.configs.loader import to_plain
from psenet.configs.loader.auto import auto_keys
from psenet.configs.loader.files import recipe_names
from psenet.errors import ConfigError


@pytest.mark.parametrize("name", recipe_names())
def test_any_recipe_takes_the_other_family_and_keeps_its_backbone_data_and_schedule(name):
    recipe = psenet.load_config(name)
    family, head = ("DBNet", "DBHead") if recipe.model.type == "PSENet" else ("PSENet", "PSENet_Head")
    config = psenet.load_config(name, {"model.type": family})
    assert config.model.detection_head.type == head
    for kept in (lambda c: c.model.backbone, lambda c: c.train_cfg, lambda c: c.data.train.img_size):
        assert kept(config) == kept(recipe)
    assert auto_keys(config) == [key for key in auto_keys(recipe) if key != "model.detection_head.layout"]
    assert psenet.load_config(to_plain(config)) == config


def test_a_file_changes_the_family_as_an_override_does_and_its_own_values_stay(tmp_path):
    (tmp_path / "db.yaml").write_text("_base_: quickstart\nmodel: {type: DBNet}\ndata: {train: {min_scale: 0.3}}")
    (tmp_path / "child.py").write_text("_base_ = 'db.yaml'\ntest_cfg = dict(unclip_ratio=2)")
    config = psenet.load_config(tmp_path / "child.py")
    assert (config.test_cfg.min_score, config.data.train.min_scale, config.test_cfg.unclip_ratio) == (0.6, 0.3, 2)
    overrides = ["data.train.min_scale=0.3", "model.type=DBNet", "test_cfg.unclip_ratio=2"]
    assert config == psenet.load_config("quickstart", overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["test_cfg.unclip_ratio=2"], "test_cfg.unclip_ratio belongs to DBNet, and model.type is PSENet"),
        (["model.type=DBNet", "model.detection_head.num_classes=3"], "num_classes belongs to PSENet"),
        (["model.detection_head.type=DBHead"], "Set it to 'PSENet_Head'"),
        (["model.type=DB"], "DBNet"),
    ],
)
def test_a_key_of_the_other_family_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        psenet.load_config("quickstart", overrides)
