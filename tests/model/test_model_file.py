import errno
import os

import pytest
import safetensors.torch
import torch

from lowshot import InputError, LowShotClassifier
from lowshot.io.tensor_file import TensorFormat
from lowshot.model.model_file import MODEL_FILE


@pytest.fixture
def saved(data, tmp_path):
    LowShotClassifier("covariance-prior").fit(data.x, data.y).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-9], "cut short"),
        (lambda whole: b"", "not a lowshot model"),
        (lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (lambda whole: safetensors.torch.save({"weight": torch.ones(2)}), "not a lowshot model"),
    ],
)
def test_a_damaged_model_is_refused(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(InputError, match=message):
        LowShotClassifier.load(saved)


def test_other_kinds_versions_and_missing_parts_are_named(saved):
    description, tensors = MODEL_FILE.read(saved)
    for file_format, parts, message in (
        (TensorFormat("model", 99), tensors, "format 99.*upgrade"),
        (TensorFormat("checkpoint", 1), tensors, "is a lowshot checkpoint, not a model"),
        (MODEL_FILE, tensors | {"method.prototypes": torch.ones(3, 2)}, "do not fit together"),
    ):
        file_format.write(saved, description, parts)
        with pytest.raises(InputError, match=message):
            LowShotClassifier.load(saved)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, data, monkeypatch, failure):
    before = saved.read_bytes()

    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        LowShotClassifier("prototypes").fit(data.x, data.y).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_again_gives_the_same_bytes_and_keeps_permissions(saved):
    before = saved.read_bytes()
    saved.chmod(0o600)
    LowShotClassifier.load(saved).save(saved)
    assert saved.read_bytes() == before
    assert saved.stat().st_mode & 0o777 == 0o600
