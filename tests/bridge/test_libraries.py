"""Models from the libraries that people use follow PyTorch's losses and weights."""

import copy
import warnings

import pytest
import torch

import treadle as td
from benchmarks.bridge_models import JOBS
from tests.bridge import other_models
from tests.bridge.support import ENTRIES, Twins, captured, sgd
from treadle.bridge import FallbackWarning


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", JOBS)
def test_a_library_model_trains_as_in_pytorch(name, entry):
    job = JOBS[name](tiny=True)
    twins = Twins(entry, job.model, job.loss)
    if name == "ode":  # its solver looks at the values of its times
        warnings.simplefilter("ignore", FallbackWarning)
    for _ in range(3):
        with td.profiler.counters() as counts:
            twins.step(*job.batch())
    assert counts.launches > 0 and counts.traces == 0
    assert name == "ode" or counts.launches in ((1,) if entry is captured else (2, 4))


@pytest.mark.parametrize("name", ["gpt2", "t5", "swin"])
def test_a_model_of_another_family_is_one_program_too(name):
    assert other_models.compare(name) == (1, [])


def test_a_trained_model_generates_and_is_saved_in_plain_pytorch(tmp_path):
    job = JOBS["llama_lora"](tiny=True)
    twins = Twins(captured, job.model.unload().requires_grad_(True), job.loss)
    (ids,), model = job.batch(), twins.models[0]
    for _ in range(2):
        twins.step(ids)
        texts = [x.generate(ids[:1], max_new_tokens=3, do_sample=False) for x in twins.models]
        assert torch.equal(*texts)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def fit_with_lightning(job, batches, backend, folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return job.loss(self.model, *batch)

        def configure_optimizers(self):
            return sgd(self.parameters())

    task = torch.compile(Task(), backend=backend) if backend else Task()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))


def fit_with_transformers(job, batches, backend, folder):
    from transformers import Trainer, TrainingArguments

    if backend:
        job.model.compile(backend=backend)
    names = "input_ids", "attention_mask", "labels"
    rows = [dict(zip(names, row, strict=True)) for x in batches for row in zip(*x, strict=True)]
    settings = {"per_device_train_batch_size": 3, "num_train_epochs": 1, "save_strategy": "no"}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "disable_tqdm": True}
    Trainer(job.model, TrainingArguments(folder, **settings), train_dataset=rows).train()


@pytest.mark.parametrize(
    ("fit", "name"), [(fit_with_lightning, "vit"), (fit_with_transformers, "bert")]
)
def test_a_trainer_that_owns_its_loop_gets_pytorchs_weights(fit, name, tmp_path):
    job = JOBS[name](tiny=True)
    twin, batches = job._replace(model=copy.deepcopy(job.model)), [job.batch() for _ in range(3)]
    start = copy.deepcopy(job.model.state_dict())
    with td.profiler.counters() as counts:
        fit(job, batches, "treadle", tmp_path)
    fit(twin, batches, None, tmp_path)
    assert counts.launches >= 6
    torch.testing.assert_close(job.model.state_dict(), twin.model.state_dict())
    assert not any(torch.equal(x, start[key]) for key, x in [*job.model.state_dict().items()][-2:])
