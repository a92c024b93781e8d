import json

import jax
import numpy as np
import pytest
from PIL import Image

import mdjax
from mdjax.exporting.timm_directory import HEAD_NAMES
from mdjax.networks.backbones.architectures import ARCHITECTURES
from mdjax.networks.variables import get_child_variables
from mdjax.system.outputs import write_outputs
from tests.exporting.models import create_random_model
from tests.support.timm_peers import create_synthetic_images

EXTENSIONS = mdjax.Extensions(
    backbones={"atto": ARCHITECTURES["convnext_atto"].clone, "vit": ARCHITECTURES["vit_tiny_patch16_224"].clone}
)


@pytest.mark.peers
@pytest.mark.parametrize("backbone_name", EXTENSIONS.backbones)
def test_timm_loads_tuned_backbone_with_its_transform(backbone_name, tmp_path):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    tuned = {"view": "whole", "backbone": backbone_name, "frozen_stages": 11, "rank": 2, "size": 64}
    frozen = tuned | {"name": "frozen", "frozen_stages": "all", "rank": 0}
    model = create_random_model([tuned, frozen], extensions=EXTENSIONS)
    assert mdjax.export(model, tmp_path, format="timm")["directory"].tolist() == [str(tmp_path / "whole")]
    mdjax.export(model, tmp_path / "named", format="timm", classifier="whole")
    assert json.loads((tmp_path / "named" / "export.json").read_text())["view"] == "whole"

    peer = timm.create_model(f"local-dir:{tmp_path / 'whole'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    images = create_synthetic_images(64, 64)
    with torch.no_grad():
        actual = peer(inputs := torch.stack([transform(Image.fromarray(image)) for image in images])).numpy()
    backbone = model.pipeline.create_classifier(model.card.config.classifiers[0]).backbone
    variables = get_child_variables("backbone", model.variables["classifiers"]["whole"])
    # A transformer's features start with the class token, which is timm's output.
    expected = jax.jit(backbone.apply)(variables, images).mean(axis=(1, 2))[:, : actual.shape[1]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert timm.create_model(f"local-dir:{tmp_path / 'named'}", pretrained=True, num_classes=7)(inputs).shape == (2, 7)


@pytest.mark.peers
def test_head_names_equal_those_of_timm():
    timm = pytest.importorskip("timm")
    for name, backbone in ARCHITECTURES.items():
        if config := timm.get_pretrained_cfg(name):
            assert HEAD_NAMES[type(backbone).__name__] == config.classifier, name


@pytest.mark.slow
def test_frozen_backbone_is_exported_only_by_name(tmp_path):
    model = create_random_model([{"view": "whole", "backbone": "atto", "frozen_stages": "all"}], extensions=EXTENSIONS)
    with pytest.raises(mdjax.InputError, match=r"Every backbone of this model is frozen.* classifier: whole"):
        mdjax.export(model, tmp_path, format="timm")
    assert mdjax.export(model, tmp_path, format="timm", classifier="whole").at[0, "architecture"] == "convnext_atto"


@pytest.mark.slow
def test_subdirectories_are_written_beside_an_exported_program(tmp_path):
    with write_outputs(tmp_path, "export") as directory:
        (directory / "program.bin").write_text("in use")
    model = create_random_model([{"view": "whole", "backbone": "atto"}], extensions=EXTENSIONS)
    mdjax.export(model, tmp_path, format="timm")
    assert (tmp_path / "whole" / "model.safetensors").exists() and (tmp_path / "program.bin").exists()
