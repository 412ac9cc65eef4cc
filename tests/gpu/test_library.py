"""The library keeps its tensors on the right device. Without a GPU, these tests run on pretend ones."""

import io
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import lowshot
from lowshot import LowShotClassifier
from lowshot.images import inference
from lowshot.methods.registry import method_names

EVALUATION = {"methods": ["prototypes", "auto"], "shots": 2, "trials": 2}


@pytest.fixture(params=["plain", "default device", "deterministic"])
def callers_state(request, gpu):
    """What a program may have set before it calls lowshot."""
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")
    return torch.device(gpu) if request.param == "default device" else nullcontext()


def assert_agree(found, expected):
    """Rounding differs between devices, so a row near a boundary may fall on its other side."""
    assert isinstance(found, np.ndarray)
    assert (found == expected).mean() >= 0.98


def test_the_gpu_refuses_what_cuda_does(gpu, deterministic):
    rows = torch.ones(3, 3, device=gpu)
    assert (rows @ rows.T)[0].device == torch.device(gpu)
    with pytest.raises(RuntimeError, match="same device"):
        rows + torch.ones(3)
    with pytest.raises(RuntimeError, match="indices should be"):
        torch.ones(3)[rows[0].long()]
    with pytest.raises(TypeError, match="convert"):
        np.concatenate([rows, rows])
    with pytest.raises(RuntimeError, match="deterministic"):
        rows.median(1)


def life_of_a_model(rows, labels, queries, device, folder):
    """Fits, changes, saves and exports a model. Returns its answers at each stage."""
    model = LowShotClassifier(device=device).fit(rows, labels)
    answers = [model.predict(queries), model.predict_proba(queries).argmax(1), model.predict_top(queries, 2).labels]
    model.add_classes(queries[:3] + 9, [99] * 3).add_classes(queries[3:5], [0, 1]).add_unlabelled(queries[5:])
    answers += [model.predict(queries), model.is_known(queries), model.novelty(queries) > 0.5]
    assert len(set(model.suggest(queries, 4).tolist())) == 4
    model.remove_examples(queries[3:4]).remove_classes([2]).rename_classes({99: 98}).remove_unlabelled()
    for prediction_only in (False, True):
        model.save(folder / "model", prediction_only=prediction_only)
        loaded = LowShotClassifier.load(folder / "model", device=device)
        answers += [loaded.predict(queries), loaded.is_known(queries)]
    return answers


@pytest.mark.parametrize("kind", ["narrow", "wide"])
def test_a_model_answers_as_on_the_cpu(gpu, callers_state, classes, embeddings, kind, tmp_path):
    make = classes if kind == "narrow" else embeddings
    rows, labels = make([14, 12, 5, 3, 1])
    queries, _ = make([20] * 5, seed=1)
    expected = life_of_a_model(rows, labels, queries, "cpu", tmp_path)
    on_the_gpu = [torch.tensor(array, device=gpu) for array in (rows, labels, queries)]
    with callers_state:
        found = life_of_a_model(*on_the_gpu, gpu, tmp_path)
    for answer, expected_answer in zip(found, expected, strict=True):
        assert_agree(answer, expected_answer)


@pytest.mark.parametrize("method", method_names())
def test_every_method_fits_and_moves_to_the_cpu(gpu, data, method, tmp_path):
    model = LowShotClassifier(method, episodes=2, device=gpu).fit(data.x, data.y)
    model.save(tmp_path / "model")
    on_the_cpu = LowShotClassifier.load(tmp_path / "model", device="cpu")
    assert_agree(model.predict(data.queries), on_the_cpu.predict(data.queries))


def test_near_copies_are_found_on_a_gpu(gpu, callers_state, embeddings):
    originals, labels = embeddings([3] * 8)
    rows = originals.repeat(3, 0) + np.random.default_rng(0).normal(0, 0.01, (72, 256)).astype(np.float32)
    rows = torch.tensor(rows, device=gpu)
    with callers_state:
        assert LowShotClassifier(device=gpu).fit(rows, labels.repeat(3)).near_copies_ == 48


def test_features_on_a_gpu_stay_there(gpu, data):
    model = LowShotClassifier(device=gpu).fit(data.x, data.y)
    assert model.read(torch.tensor(data.queries, device=gpu)).features.device == torch.device(gpu)


class CpuOnlyPickler(pickle.Pickler):
    def reducer_override(self, value):
        assert not (torch.is_tensor(value) and value.is_cuda), "a machine with no GPU could not load this"
        return NotImplemented


@pytest.mark.parametrize("method", ["auto", "cpaan"])
def test_a_pickle_from_a_gpu_loads_without_one(gpu, data, method, monkeypatch):
    rows, queries = (torch.tensor(array, device=gpu) for array in (data.x, data.queries))
    model = LowShotClassifier(method, episodes=2, device=gpu).fit(rows, data.y)
    if method == "auto":
        model.add_unlabelled(queries)
    expected = model.predict(data.queries)
    file = io.BytesIO()
    CpuOnlyPickler(file).dump(model)
    assert_agree(pickle.loads(file.getvalue()).predict(queries), expected)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = pickle.loads(file.getvalue())
    assert loaded.device == "auto"
    assert_agree(loaded.predict(data.queries), expected)


def accuracies(results):
    return [results.accuracy(method, 2)[0] for method in results.methods]


@pytest.mark.parametrize("on_the_gpu", ["both", "data", "test"])
@pytest.mark.parametrize("test_classes", ["new", "the same"])
def test_evaluate_takes_data_and_test_data_on_any_device(gpu, classes, on_the_gpu, test_classes):
    rows, labels = classes([20] * 6)
    test_rows, test_labels = classes([20] * 6, seed=1)
    test_labels += 6 if test_classes == "new" else 0
    expected = lowshot.evaluate(rows, labels, test=(test_rows, test_labels), device="cpu", **EVALUATION)
    rows = rows if on_the_gpu == "test" else torch.tensor(rows, device=gpu)
    test_rows = test_rows if on_the_gpu == "data" else torch.tensor(test_rows, device=gpu)
    found = lowshot.evaluate(rows, labels, test=(test_rows, test_labels), device=gpu, **EVALUATION)
    np.testing.assert_allclose(accuracies(found), accuracies(expected), atol=1)


def test_episodes_score_as_on_the_cpu(gpu, callers_state, classes):
    rows, labels = classes([20] * 6)
    options = {"ways": 2, "tasks": 20, **EVALUATION}
    expected = lowshot.evaluate(rows, labels, device="cpu", **options)
    rows = torch.tensor(rows, device=gpu)
    with callers_state:
        found = lowshot.evaluate(rows, labels, device=gpu, **options)
    np.testing.assert_allclose(accuracies(found), accuracies(expected), atol=1)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_every_thread_embeds_on_the_callers_current_gpu(gpu, photo_folder, backbone_file, device, monkeypatch):
    monkeypatch.setenv("LOWSHOT_PRECISION", "float32")
    expected = lowshot.embed(photo_folder, backbone=backbone_file, device="cpu")
    monkeypatch.setenv("LOWSHOT_CACHE", str(photo_folder.with_name("an empty cache")))
    used = set()
    run_network = inference.run_network

    def run_and_note(network, *others):
        used.add(next(network.parameters()).device)
        return run_network(network, *others)

    monkeypatch.setattr(inference, "run_network", run_and_note)
    with torch.cuda.device(gpu):
        found = lowshot.embed(photo_folder, backbone=backbone_file, device=device)
    assert used == {torch.device(gpu)}
    np.testing.assert_allclose(found.features, expected.features, atol=1e-5)


def test_a_model_of_photos_is_fitted_on_a_gpu(gpu, callers_state, photo_folder, backbone_file, monkeypatch):
    monkeypatch.setenv("LOWSHOT_PRECISION", "float32")
    with callers_state:
        model = LowShotClassifier(backbone=backbone_file, device=gpu).fit(photo_folder)
        assert model.score(photo_folder) == 1
