"""Learning-rate schedules against PyTorch's."""

import copy

import pytest
import torch

import treadle as td
from treadle.core import epoch
from treadle.core.mode import using
from treadle.core.trace import Trace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS = 20
METRICS = [5, 4, 4, 4, 3.99, 4, 4, 4, 3, 3, 3, 6, 6, 6, 6, 6, 6, 6, 6, 6]
SCHEDULES = {
    "lambda": lambda s, o: s.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: t / 10]),
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [0, 4, 4, 7.5, 9.0], 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o, 0.5, 4),
    "linear": lambda s, o: s.LinearLR(o, 0.8, 0.0, 11),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6, 0.001),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    "one cycle": lambda s, o: s.OneCycleLR(o, [1, 2], STEPS),
    "three phases": lambda s, o: s.OneCycleLR(
        o, 1, epochs=4, steps_per_epoch=5, anneal_strategy="linear", three_phase=True
    ),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, 1, 4), s.ConstantLR(o, 0.5), s.CosineAnnealingLR(o, 9)], [4, 11]
    ),
    "two cycles in turn": lambda s, o: s.SequentialLR(
        o, [s.CyclicLR(o, 0.01, 0.5, 4), s.OneCycleLR(o, 1, STEPS)], [9]
    ),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda t: 1 - t / 50),
    "polynomial": lambda s, o: s.PolynomialLR(o, 12, 2.0),
    "cyclic": lambda s, o: s.CyclicLR(o, [0.01, 0.2], 0.5, 3, 2, "triangular2"),
    "fading cycles": lambda s, o: s.CyclicLR(o, 0.01, 0.5, 4, mode="exp_range", gamma=0.9),
    "scaled cycles": lambda s, o: s.CyclicLR(o, 0.01, 0.5, 2, scale_fn=lambda cycle: 1 / cycle),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 9), s.ExponentialLR(o, 0.9)]),
    "swa": lambda s, o: (td if s is td.optim.lr_scheduler else torch).optim.swa_utils.SWALR(
        o, 0.05
    ),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, "min", 0.5, 1, 0.01, cooldown=1, min_lr=0.02),
    "plateau of a score": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 2, 1.5, "abs"),
}


def start(library, name, optimizer="SGD"):
    groups = [{"params": library.zeros(1), "lr": lr} for lr in (0.1, 0.3)]
    optimizer = getattr(library.optim, optimizer)(groups)
    return SCHEDULES[name](library.optim.lr_scheduler, optimizer)


def history(scheduler, steps):
    found = []
    for step in steps:
        for group in scheduler.optimizer.param_groups:
            found += [group["lr"], *group.get("betas", [group.get("momentum")])]
        scheduler.step(*[METRICS[step]] * ("Plateau" in type(scheduler).__name__))
        found += scheduler.get_last_lr()
    return pytest.approx(found, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_and_momenta_follow_pytorch(name, optimizer):
    ours, theirs = (history(start(lib, name, optimizer), range(STEPS)) for lib in (td, torch))
    assert ours.expected == theirs


@pytest.mark.parametrize("source", [td, torch], ids=["ours", "theirs"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_resumes_from_state_dicts(name, source):
    first, second = start(source, name), start(td, name)
    history(first, range(7))
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert history(second, range(7, STEPS)).expected == history(first, range(7, STEPS))


@pytest.mark.parametrize("name", ["step", "multi-step", "exponential", "cosine", "restarts"])
def test_jumping_to_an_epoch_follows_pytorch(name):
    ours, theirs = start(td, name), start(torch, name)
    for target in 2.5, 10, 4, None:
        ours.step(target)
        theirs.step(target)
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())


def test_schedules_on_one_optimizer_multiply_and_resume_by_last_epoch():
    def rates(library):
        first, schedulers = start(library, "cosine"), library.optim.lr_scheduler
        second = schedulers.ExponentialLR(first.optimizer, 0.9)
        for scheduler in [first, second] * 3:
            scheduler.step()
        return history(schedulers.LinearLR(first.optimizer, last_epoch=2), range(4))

    assert rates(td).expected == rates(torch)


def test_stepping_a_schedule_starts_no_epoch():
    scheduler = start(td, "one cycle", "Adam")
    before = epoch.current
    history(scheduler, range(STEPS))
    assert epoch.current == before
    with pytest.raises(ValueError, match="at most 20 steps"):
        scheduler.step()


def test_a_schedule_cannot_be_stepped_inside_a_recording():
    scheduler = start(td, "step")
    with using(trace=Trace("train")), pytest.raises(td.CaptureError, match="after the call"):
        scheduler.step()
    assert scheduler.last_epoch == 0


@pytest.mark.parametrize("source", [td, torch], ids=["ours", "theirs"])
@pytest.mark.parametrize("optimizer_first", [True, False], ids=["made after the load", "alone"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_loading_a_schedule_restores_its_rates(name, optimizer_first, source):
    first = start(source, name)
    history(first, range(7))
    optimizer = td.optim.SGD([{"params": td.zeros(1), "lr": lr} for lr in (0.1, 0.3)])
    if optimizer_first:
        optimizer.load_state_dict(first.optimizer.state_dict())
    second = SCHEDULES[name](td.optim.lr_scheduler, optimizer)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert history(second, range(7, STEPS)).expected == history(first, range(7, STEPS))


@pytest.mark.parametrize("source", [td, torch], ids=["ours", "theirs"])
def test_two_schedules_of_one_optimizer_load_in_any_order(source):
    def both(library):
        first = start(library, "step")
        return (
            first.optimizer,
            library.optim.lr_scheduler.ExponentialLR(first.optimizer, 0.9),
            first,
        )

    saved, loaded = both(source), both(td)
    saved[2].step(), saved[1].step()
    for old, new in zip(saved, loaded, strict=True):
        new.load_state_dict(old.state_dict())
    assert loaded[0].param_groups[0]["lr"] == pytest.approx(0.09)


@pytest.mark.parametrize("steps", [3, 4, 5])
@pytest.mark.parametrize(
    "make",
    [
        lambda s, o, **last: s.StepLR(o, 2, 0.5, **last),
        lambda s, o, **last: s.MultiStepLR(o, [4, 6], 0.5, **last),
        lambda s, o, **last: s.SequentialLR(o, [s.LinearLR(o), s.StepLR(o, 2)], [4], **last),
    ],
)
def test_a_schedule_that_is_told_its_last_epoch_goes_on_from_there(make, steps):
    old, new = (td.optim.SGD([td.zeros(1)], lr=0.1) for _ in range(2))
    first = make(td.optim.lr_scheduler, old)
    history(first, range(steps))
    new.load_state_dict(old.state_dict())
    second = make(td.optim.lr_scheduler, new, last_epoch=steps - 1)
    assert history(second, range(5)).expected == history(first, range(5))


def test_a_chain_can_be_one_part_of_a_sequence():
    s, optimizer = td.optim.lr_scheduler, td.optim.SGD([td.zeros(1)], lr=1.0)
    chains = [
        s.ChainedScheduler([s.ConstantLR(optimizer, f, 2), s.ExponentialLR(optimizer, 0.5)])
        for f in (0.5, 0.25)
    ]
    schedule, rates = s.SequentialLR(optimizer, chains, [3]), []
    for _ in range(6):
        rates += schedule.get_last_lr()
        schedule.step()
    assert rates == [0.5, 0.25, 0.25, 0.25, 0.125, 0.25]
