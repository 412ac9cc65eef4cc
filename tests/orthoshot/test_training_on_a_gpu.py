import pytest
import torch

from lowshot.runtime.devices import GraphedStep

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def test_replays_give_the_losses_of_plain_steps(make_step, settings):
    """Each step has other images, another seed and another rate, so a replay that missed one would differ."""
    replayed = make_step(settings, "cuda:0")
    plain = make_step(settings, "cuda:0")
    plain._run = plain.on_device
    for seed in range(8):
        rate = 1e-3 * seed
        losses = [step(step.inputs.draw(seed), seed, rate) for step in (replayed, plain)]
        torch.testing.assert_close(*losses, rtol=0.02, atol=0)  # bfloat16 keeps about 0.4% of each value.
    if settings["recipe"] != "paper":
        assert isinstance(replayed._run, GraphedStep)
        assert replayed._run.graph is not None


def test_a_replay_reads_the_rate(make_step):
    step = make_step({"recipe": "photos-long", "batch": 16}, "cuda:0")
    for seed in range(5):
        step(step.inputs.draw(seed), seed, 0.01)
    weight = step.learner.classifier.weight
    before = weight.detach().clone()
    step(step.inputs.draw(5), 5, 0.0)
    assert torch.equal(weight, before)
    step(step.inputs.draw(6), 6, 0.01)
    assert not torch.equal(weight, before)


def test_no_step_waits_for_the_gpu(make_step, settings):
    step = make_step(settings, "cuda:0")
    for seed in range(5):
        step(step.inputs.draw(seed), seed, 0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = step(step.inputs.draw(5), 5, 0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


def test_the_default_run_learns_resumes_and_keeps_the_random_state(train, stop_halfway, tmp_path):
    options = {"device": "cuda", "steps": 100, "checkpoint": tmp_path / "run"}
    state = torch.cuda.get_rng_state()
    stop_halfway(**options)
    trained = train(**options)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert (trained.best.name, trained.recipe.head) == ("resnet12", "softmax")
    assert len(trained.history.losses) == 100
    assert trained.history.losses[-1][0] < 0.5 * trained.history.losses[0][0]
