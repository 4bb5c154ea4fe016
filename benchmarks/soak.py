"""Mixed training for a long time. It fails if what the process holds keeps growing.

    python -m benchmarks.soak --minutes 60

The first half is a warm-up, in which the bounded caches must fill: that takes some 100 rounds.
Linux only, since it reads /proc.
"""

import argparse
import functools
import gc
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import treadle as td
import treadle.nn.functional as F
from treadle import flow, nn, static
from treadle.backends import cache
from treadle.utils.checkpoint import checkpoint
from treadle.utils.data import DataLoader, TensorDataset

#: By what share each measure may `rise`. What the caches hold varies in size.
ALLOWED = {
    "memory MB": 0.02,
    "objects": 0.02,
    "threads": 0,
    "files": 0,
    "mappings": 0.02,
    "cache MB": 0.02,
}
#: Small enough that the kernel cache fills during the warm-up.
CACHE_MB = 8
#: Enough to come close to the top and the bottom of each swing of a cache.
SAMPLES, SAMPLES_PER_ROW = 360, 30
WORDS, WIDTH, CLASSES = 50, 16, 4


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.attention = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True)
        self.recurrence = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, words):
        return self.head(self.recurrence(self.attention(self.embedding(words)))[0].mean(1))


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES)),
    )


def labelled(x):
    return x, td.randint(CLASSES, (len(x),))


def sentences(count, length):
    return labelled(td.randint(WORDS, (count, length)))


def size(most):
    """Most combinations of a few such sizes never come twice."""
    return random.randint(2, most)


def new_problem():
    """A perceptron of new sizes, and a batch for it."""
    inputs, hidden = size(100), size(200)
    activation = random.choice([nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU])
    layers = nn.Linear(inputs, hidden), nn.LayerNorm(hidden), activation(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(hidden, CLASSES)), *labelled(td.randn(size(64), inputs))


def eager_step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()


class Soak:
    """A job that lasts, and the activities of one round."""

    def __init__(self, folder):
        self.folder = folder
        self.fabric = td.Fabric("cpu", loggers=td.fabric.CSVLogger(os.path.join(folder, "logs")))
        tagger = Tagger()
        self.tagger, self.optimizer = self.fabric.setup(tagger, td.optim.AdamW(tagger.parameters()))
        self.schedule = td.optim.lr_scheduler.CosineAnnealingWarmRestarts(self.optimizer, 100)
        self.step = td.capture_step(self.loss, self.optimizer, max_grad_norm=1.0)
        self.predict = td.capture(self.tagger)
        self.vision = convolutional()
        self.vision_optimizer = td.optim.SGD(self.vision.parameters(), lr=0.01, momentum=0.9)
        self.data = TensorDataset(*sentences(128, 12))
        self.loader = DataLoader(self.data, 16, True, num_workers=1, persistent_workers=True)

    def loss(self, words, labels):
        return F.cross_entropy(self.tagger(words), labels)

    def replays(self):
        for length in random.choices([8, 12, 16], k=100):
            loss = self.step(*sentences(16, length)).loss
            self.schedule.step()
        self.fabric.log("loss", loss)

    def new_shapes_captured(self):
        self.step(*sentences(size(64), size(64)))

    def new_shapes_eager(self):
        for _ in range(3):
            eager_step(self.tagger, self.optimizer, *sentences(size(64), size(64)))
            images = td.randn(size(16), 3, size(40), size(40))
            eager_step(self.vision, self.vision_optimizer, *labelled(images))

    def loose_operations(self):
        for _ in range(10):
            x = td.randn(size(300), size(300), requires_grad=True)
            picked = x[td.randint(len(x), (size(50),))][:, : size(300)]
            total = td.einsum("ij,kj->ik", picked, picked).logsumexp(0).sum() * random.random()
            total = total + x[x > 1].sum() + td.cat([x, x]).sort().values.cumsum(0).mean()
            total.backward()

    def evaluation(self):
        self.tagger.eval()
        with td.no_grad():
            self.predict(sentences(size(64), size(64))[0]).argmax(1).tolist()
        self.tagger.train()

    def short_lived_models(self):
        model, x, y = new_problem()
        kind = random.choice([td.optim.SGD, td.optim.Adam, td.optim.RMSprop])
        model, optimizer = self.fabric.setup(model, kind(model.parameters(), lr=random.random()))
        step = td.capture_step(lambda x, y: F.cross_entropy(model(x), y), optimizer)
        for _ in range(20):
            step(x, y)
        with td.autocast("cpu", td.bfloat16):
            eager_step(functools.partial(checkpoint, model), optimizer, x, y)

    def scans(self):
        weight = td.randn(8, 8, requires_grad=True)
        decay = random.random()
        xs = td.randn(size(50), size(20), 8)
        last, _ = td.scan(lambda h, x: ((decay * h @ weight + x).tanh(), None), xs[0], xs)
        last.sum().backward()

    def static_programs(self):
        model, x, _ = new_problem()
        with static.program_guard(program := static.Program()):
            loss = model(static.data("x", x.shape, "float32")).square().mean()
            static.minimize(td.optim.SGD(model.parameters(), lr=0.1), loss)
        static.Executor("cpu").run(program, {"x": x.numpy()}, [loss])

    def refused_steps(self):
        words, labels = sentences(16, 8)
        try:
            self.step(words + WORDS, labels)
        except IndexError:
            return
        raise AssertionError("a word out of range was accepted")

    def checkpoints(self):
        path = os.path.join(self.folder, "last.safetensors")
        state = {"model": self.tagger, "optimizer": self.optimizer, "schedule": self.schedule}
        self.fabric.save(path, state)
        self.fabric.load(path, state)
        td.save(self.vision.state_dict(), path)
        self.vision.load_state_dict(td.load(path))

    def workers(self):
        for batch in self.loader:
            self.step(*batch)
        next(iter(DataLoader(self.data, 16, num_workers=2)))  # an epoch that is left unfinished

    def forks(self):
        child = multiprocessing.get_context("fork").Process(target=self.new_shapes_eager)
        child.start()
        child.join()
        assert child.exitcode == 0

    def flow_matching(self):
        path, points = os.path.join(self.folder, "geometry"), td.randn(20 + size(40), size(30))
        preprocessor = flow.CDCPreprocessor(k_neighbors=8, d_cdc=2)
        preprocessor.add_latents(points)
        preprocessor.compute_all(path, progress=False)
        eigenpairs = flow.GammaBDataset(path).eigenpairs(range(len(points)))
        noisy, _ = flow.conditional_path(points, td.randn_like(points), 0.5, eigenpairs)
        flow.sample(lambda x, t: -x * t[:, None], noisy, steps=3)


#: Each activity, and after how many rounds it comes again.
ACTIVITIES = {
    Soak.replays: 1,
    Soak.new_shapes_captured: 1,
    Soak.new_shapes_eager: 1,
    Soak.loose_operations: 1,
    Soak.evaluation: 1,
    Soak.short_lived_models: 1,
    Soak.scans: 1,
    Soak.static_programs: 2,
    Soak.refused_steps: 1,
    Soak.checkpoints: 5,
    Soak.workers: 5,
    Soak.forks: 5,
    Soak.flow_matching: 5,
}


def measure():
    gc.collect()
    process = Path("/proc/self")
    pages = int((process / "statm").read_text().split()[1])
    return {
        "memory MB": pages * os.sysconf("SC_PAGE_SIZE") / 1e6,
        "objects": sys.getallocatedblocks(),
        "threads": len(os.listdir(process / "task")),
        "files": len(os.listdir(process / "fd")),
        "mappings": len((process / "maps").read_text().splitlines()),
        "cache MB": cache.usage().nbytes / 1e6,
    }


def samples(soak, activities, minutes):
    """Work for so long, and yield the minutes, the rounds and the measures at even intervals."""
    start, rounds = time.monotonic(), itertools.count()
    for sample in range(1, SAMPLES + 1):
        for number in rounds:
            for activity in activities:
                if number % ACTIVITIES[activity] == 0:
                    activity(soak)
            if (elapsed := (time.monotonic() - start) / 60) > minutes * sample / SAMPLES:
                break
        yield elapsed, number + 1, measure()


def rise(values):
    """By what share both the lowest and the highest value of the last quarter exceed the third's.

    A cache that fills and is emptied swings between the same bounds, wherever a quarter begins in
    its swing. A leak lifts both bounds.
    """
    quarter = len(values) // 4
    before, last = values[-2 * quarter : -quarter], values[-quarter:]
    return min(bound(last) / bound(before) for bound in (min, max)) - 1


def print_row(*cells):
    texts = (f"{x:,.1f}" if isinstance(x, float) else str(x) for x in cells)
    print("".join(f"{text:>11}" for text in texts), flush=True)


def main():
    names = {activity.__name__: activity for activity in ACTIVITIES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="to find a leak")
    options = parser.parse_args()
    activities, history = [names[name] for name in options.only], []
    warnings.filterwarnings("ignore", ".* has been recorded .* times")  # as it is meant to be
    with tempfile.TemporaryDirectory(prefix="treadle-soak-") as folder:
        os.environ.update(TREADLE_CACHE_DIR=folder, TREADLE_CACHE_MB=str(CACHE_MB))
        td.Fabric.seed_everything(0)
        print_row("minutes", "rounds", *ALLOWED)
        for minutes, rounds, measures in samples(Soak(folder), activities, options.minutes):
            history.append(measures)
            if len(history) % SAMPLES_PER_ROW == 0:
                print_row(minutes, rounds, *measures.values())
    rises = {name: rise([measures[name] for measures in history]) for name in ALLOWED}
    print_row("rise", "", *(f"{share:+.1%}" for share in rises.values()))
    print_row("allowed", "", *(f"{share:.0%}" for share in ALLOWED.values()))
    if growing := [name for name in ALLOWED if rises[name] > ALLOWED[name]]:
        sys.exit(f"Still growing: {', '.join(growing)}.")


if __name__ == "__main__":
    main()
