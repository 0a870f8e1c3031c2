"""The trainer and its folder, under each fault that they must survive. Also the two-process test's script."""

import json
import math
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from edmsound.checkpoints import CHECKPOINT, is_finished, run_training
from edmsound.diffusion import DiffusionLoss, Preconditioned
from edmsound.network_benchmarks import gpu, kills
from edmsound.training import PAPER_TRAINING, PATIENCE, Budget, Trainer, TrainingSettings
from edmsound.unet import UNetSettings


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(17, width), nn.SiLU(), nn.Linear(width, 16))
        self.frozen = nn.Parameter(torch.ones(16), requires_grad=False)

    def forward(self, x, c_noise, condition):
        return self.frozen * self.layers(torch.cat([x, c_noise[:, None]], dim=1))


def draw(generator):
    return 0.2 * torch.randn(32, 1, generator=generator).repeat(1, 16), torch.zeros(32, 0)


def new_trainer(steps=20, each=lambda trainer, batch: None, width=32, budget=None, **settings):
    """Return a toy trainer. `each` sees every batch that it draws, and may change it or make trouble."""
    torch.manual_seed(0)

    def batches(generator):
        batch = draw(generator)
        each(trainer, batch)
        return batch

    objective, held_out = DiffusionLoss(Preconditioned(Network(width))), [draw(torch.Generator().manual_seed(1))]
    budget, settings = budget or Budget(steps=steps), TrainingSettings(**settings)
    trainer = Trainer(objective, batches, budget, settings, held_out, torch.float32, "cpu")
    return trainer


def at_step(step, action):
    return lambda trainer, batch: trainer.step == step and action()


def save(weights, folder):
    save_file(weights, folder / "model.safetensors")


def interrupted(folder, **options):
    with pytest.raises(KeyboardInterrupt):
        run_training(new_trainer(each=at_step(9, lambda: signal.raise_signal(signal.SIGINT)), **options), folder, save)
    return folder / CHECKPOINT


def assert_as_unbroken(folder, steps=20):
    trainer = new_trainer(steps)
    list(trainer)
    assert_close(load_file(folder / "model.safetensors"), trainer.weights(), rtol=0, atol=0)


def test_the_rate_warms_up_then_decays_or_stays():
    rates = [TrainingSettings(1.0, warmup_steps=10).rate(step, step / 1000) for step in range(1000)]
    assert rates[0] == 0.1 and max(rates) == rates[9] and rates[-1] == pytest.approx(0.001)
    assert PAPER_TRAINING.rate(1000, 0.01) == PAPER_TRAINING.rate(99_000, 0.99) == 4e-5


@pytest.mark.parametrize("budget", [{}, {"minutes": 1, "steps": 1}, {"minutes": math.nan}, {"steps": 0}])
def test_bad_budgets_are_refused(budget):
    with pytest.raises(ValueError, match="minutes|steps"):
        Budget(**budget)


def test_a_budget_in_minutes_ends_at_the_first_step_past_it():
    seconds = [0, *(progress.seconds for progress in new_trainer(budget=Budget(minutes=0.002)))]
    assert seconds[-2] < 0.12 <= seconds[-1]


def test_frozen_parameters_are_left_alone_and_not_checkpointed():
    trainer = new_trainer(weight_decay=0.5)
    list(trainer)
    assert trainer.weights()["denoiser.network.frozen"].eq(1).all()
    assert not any("frozen" in name for name in trainer.state_dict())


def test_a_bad_batch_is_dropped(tmp_path, caplog):
    trainer = new_trainer(each=lambda trainer, batch: trainer.step == 5 and batch[0].fill_(math.nan))
    assert run_training(trainer, tmp_path, save).dropped_steps == 1
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "model.safetensors").values())
    assert "1 of 20 steps were dropped" in caplog.text


def test_lasting_nan_stops_with_the_last_good_checkpoint(tmp_path):
    trainer = new_trainer(60, lambda trainer, batch: trainer.step >= 5 and batch[0].fill_(math.inf))
    with pytest.raises(ValueError, match="from step 6 on: lower learning_rate"):
        run_training(trainer, tmp_path, save, save_seconds=0)
    assert trainer.step == 5 + PATIENCE
    assert run_training(new_trainer(60), tmp_path, save).resumed_from_step == 5
    assert_as_unbroken(tmp_path, 60)


def test_out_of_memory_names_the_setting():
    with pytest.raises(ValueError, match="out of memory: lower batch_size"):
        list(new_trainer(each=at_step(0, lambda: torch.empty(2**60, dtype=torch.uint8))))


def test_ctrl_c_loses_nothing(tmp_path):
    interrupted(tmp_path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and not is_finished(tmp_path)
    run = run_training(new_trainer(), tmp_path, save)
    assert (run.resumed_from_step, run.steps) == (10, 20)
    assert [point["step"] for point in run.history] == list(range(1, 21))
    assert json.loads((tmp_path / "training.json").read_text()) == run.to_dict()
    assert_as_unbroken(tmp_path)


def test_kills_lose_nothing():
    result = kills(count=3, steps=30)
    assert result["same_weights"]
    assert [event["signal"] for event in result["events"]] == ["SIGKILL", "SIGTERM", "SIGKILL"]


def test_a_write_that_runs_out_of_room_leaves_the_last_checkpoint(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_step(8, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1])))
    try:
        with pytest.raises(OSError, match="cannot save in .* carries on"):
            run_training(new_trainer(12, fill, width=4096), tmp_path, save, save_seconds=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob(".*.partial*"))
    resumed, unbroken = new_trainer(12, width=4096), new_trainer(12, width=4096)
    assert run_training(resumed, tmp_path, save).resumed_from_step == 8
    list(unbroken)
    assert_close(resumed.weights(), unbroken.weights(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_logs_that_cannot_be_written_cost_nothing(tmp_path, caplog):
    def block():
        (tmp_path / "logs").rename(tmp_path / "moved")
        (tmp_path / "logs").touch()

    run_training(new_trainer(60, at_step(3, block)), tmp_path, save)
    assert caplog.text.count("TensorBoard logging failed") == 1
    assert_as_unbroken(tmp_path, 60)


def test_two_runs_cannot_share_a_folder(tmp_path):
    intruder = new_trainer()

    def intrude():
        with pytest.raises(OSError, match="Another run"):
            run_training(intruder, tmp_path, save)

    run_training(new_trainer(each=at_step(3, intrude)), tmp_path, save)
    assert_as_unbroken(tmp_path)


def test_a_finished_model_and_other_files_are_never_overwritten(tmp_path):
    run_training(new_trainer(), tmp_path / "model", save)
    with pytest.raises(FileExistsError, match="finished model"):
        run_training(new_trainer(40), tmp_path / "model", save)
    assert_as_unbroken(tmp_path / "model")
    with pytest.raises(FileExistsError, match="not empty"):
        run_training(new_trainer(), tmp_path, save)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-100], "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "is damaged"),
        (lambda data: data.replace(b'"format_version":"1"', b'"format_version":"9"'), "has format 9"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_named_and_kept(tmp_path, spoil, message):
    path = interrupted(tmp_path)
    path.write_bytes(spoiled := spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{CHECKPOINT} {message}"):
        run_training(new_trainer(), tmp_path, save)
    assert path.read_bytes() == spoiled


def test_changed_settings_are_applied_or_refused_by_name(tmp_path, caplog):
    interrupted(tmp_path)
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        run_training(new_trainer(seed=1), tmp_path, save)
    with pytest.raises(ValueError, match="preset was None and is now other"):
        run_training(new_trainer(), tmp_path, save, fixed={"preset": "other"})
    with pytest.raises(ValueError, match=f"{CHECKPOINT}: .*different network"):
        run_training(new_trainer(width=8), tmp_path, save)
    trainer = new_trainer(30, learning_rate=0.5, decay=False)
    with mock.patch.object(trainer.optimiser, "step", wraps=trainer.optimiser.step) as step:
        assert run_training(trainer, tmp_path, save).steps == 30
    assert step.call_args.args == (0.5,)
    assert "learning_rate changed from 0.002 to 0.5" in caplog.text and "steps changed from 20 to 30" in caplog.text


def test_a_budget_already_spent_finishes_the_run_as_it_stands(tmp_path):
    interrupted(tmp_path)
    run = run_training(new_trainer(5), tmp_path, save)
    assert run.steps == run.evaluations[-1].step == 10 and is_finished(tmp_path)


def test_a_failed_preview_costs_nothing(tmp_path, caplog):
    trainer = new_trainer(60)

    def preview(weights):
        for parameter in trainer.optimiser.parameters.values():
            parameter.normal_()
        raise RuntimeError("no speaker")

    run_training(trainer, tmp_path, save, preview)
    assert caplog.text.count("no speaker") == 1
    assert_as_unbroken(tmp_path, 60)


def test_tensorboard_has_losses_by_level_and_previews(tmp_path, capfd):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = run_training(new_trainer(100), tmp_path, save, lambda weights: {"tone": (torch.arange(800.0).sin(), 8000)})
    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.value for event in logs.Scalars("loss/held_out")] == pytest.approx(
        [e.held_out for e in run.evaluations]
    )
    assert sum(tag.startswith("held_out_by_level/") for tag in logs.Tags()["scalars"]) == 4
    assert (logs.Tags()["audio"], logs.Tags()["images"]) == (["preview/tone"], ["spectrogram/tone"])
    output = capfd.readouterr()
    assert output.out == "" and output.err.count(" left") == 10


@pytest.mark.parametrize(
    ("examples", "copies", "other"), [(4, None, "last"), (4, 1, "last"), (4, 0, "earlier"), (2000, 1, None)]
)
def test_memorisation_is_reported_only_on_a_small_set(tmp_path, caplog, examples, copies, other):
    generator = torch.Generator().manual_seed(0)
    data = 0.07 * torch.randn(examples + 512, 8, generator=generator) @ torch.randn(8, 16, generator=generator)

    def from_data(trainer, batch):
        batch[0].copy_(data[512:][torch.randint(examples, (32,))])

    def loss_of(folder):
        weights = load_file(folder / "model.safetensors")
        trainer.optimiser.average |= {name: weight for name, weight in weights.items() if "frozen" not in name}
        return trainer.evaluate().held_out

    trainer = new_trainer(400, from_data, width=128, learning_rate=0.01)
    trainer.held_out = [(data[:512], torch.zeros(512, 0))]
    run = run_training(trainer, tmp_path, save, copies=None if copies is None else lambda: copies)
    assert ("memorising" in caplog.text) == (examples == 4)
    assert (run.memorised_after_step is not None) == (other == "last")
    assert [path.parent.name for path in tmp_path.glob("*/model.safetensors")] == [other] * (examples == 4)
    best, last = min(evaluation.held_out for evaluation in run.evaluations), run.evaluations[-1].held_out
    assert loss_of(tmp_path) == (best if other == "last" else last)
    assert other is None or loss_of(tmp_path / other) == (last if other == "last" else best)


@pytest.mark.parametrize("copies", [0, 3])
def test_copying_is_reported_with_nothing_held_out(tmp_path, caplog, copies):
    trainer = new_trainer(500)
    trainer.held_out, trainer.step = (), 495
    assert run_training(trainer, tmp_path, save, copies=lambda: copies).copies == copies
    assert ("3 of the model's trial clips copied" in caplog.text) == bool(copies)


def test_the_gpu_benchmark_runs_when_pointed_at_the_cpu():
    settings = UNetSettings(8, (1, 1, 1), 1, 0)
    result = gpu(settings=settings, frames=8, batch_size=2, steps=1, compiled=False, device="cpu")
    plain, fast = (result["training"][name] for name in ("float32_eager", "tuned_short_budget"))
    assert fast["first_loss"] == pytest.approx(plain["first_loss"], rel=0.02)
    assert result["sampling"]["relative_difference"] < 0.1 and json.dumps(result)


def as_one_of_two_processes(folder):
    def preview(weights):
        trainer.objective(*trainer.held_out[0])
        raise RuntimeError("a preview that fails on one process")

    trainer = new_trainer(1, accumulation=2, max_gradient_norm=1e9)
    list(trainer)
    save_file(trainer.state_dict(), folder / f"step-{os.environ['RANK']}")
    trainer = new_trainer(60)
    run_training(trainer, folder / "unbroken", save, preview)
    ctrl_c = at_step(9, lambda: os.environ["RANK"] == "1" and signal.raise_signal(signal.SIGINT))
    with suppress(KeyboardInterrupt):
        run_training(new_trainer(60, ctrl_c), folder / "resumed", save)
    assert run_training(new_trainer(60), folder / "resumed", save).resumed_from_step == 10
    with pytest.raises(FileExistsError):
        run_training(new_trainer(60), folder / "resumed", save)
    torch.distributed.destroy_process_group()


def test_two_processes_match_one_and_resume(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = socket.if_indextoname(1)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback}
    shared |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environments = [os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]  # as torchrun sets them
    children = [subprocess.Popen([sys.executable, __file__, tmp_path], env=env) for env in environments]
    try:
        assert [child.wait(timeout=240) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()

    alone = new_trainer(1, accumulation=4, max_gradient_norm=1e9)
    list(alone)
    expected = {name: t for name, t in alone.state_dict().items() if name.startswith("exp_avg/")}  # 0.1 × the gradient
    for rank in "01":
        state = load_file(tmp_path / f"step-{rank}")
        assert_close({name: state[name] for name in expected}, expected, rtol=1e-4, atol=1e-8)
    assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("resumed", "unbroken")), rtol=0, atol=0
    )


if __name__ == "__main__":
    as_one_of_two_processes(Path(sys.argv[1]))
