import torch
from seeded import initialized, normal, report
from skorch import NeuralNetClassifier
from skorch.callbacks import Checkpoint, GradientNormClipping, LRScheduler

x = normal(60, 4).numpy()
y = (x[:, 0] > x[:, 1]).astype("int64")
layers = torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2), torch.nn.Softmax(-1)
callbacks = [
    LRScheduler("StepLR", step_size=1),
    GradientNormClipping(1),
    Checkpoint(load_best=True),
]
net = NeuralNetClassifier(
    initialized(torch.nn.Sequential(*layers)),
    max_epochs=3,
    batch_size=16,
    optimizer=torch.optim.Adam,
    callbacks=callbacks,
    verbose=0,
).fit(x, y)
report("skorch", [*net.history[:, "train_loss"], net.score(x, y), net.predict_proba(x)[0, 0]])
