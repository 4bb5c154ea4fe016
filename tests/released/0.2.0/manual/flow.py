# ruff: noqa
import treadle as td
import treadle.nn.functional as F
from treadle import flow, nn


class Velocity(nn.Sequential):
    def forward(self, x, t):
        return super().forward(td.cat([x, t[:, None]], 1))


model = Velocity(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 2))
data = F.normalize(td.randn(320, 2))  # points on a circle

preprocessor = flow.CDCPreprocessor()
preprocessor.add_latents(data)  # [N, ...]; the keys are 0 to N - 1
if not preprocessor.is_current("geometry.safetensors"):
    preprocessor.compute_all("geometry.safetensors")
cache = flow.GammaBDataset("geometry.safetensors", "cpu")


def loss_fn(x1, eigenpairs):
    t = td.rand(len(x1))
    x_t, target = flow.conditional_path(x1, td.randn_like(x1), t, eigenpairs)
    return F.mse_loss(model(x_t, t), target)


train = td.capture_step(loss_fn, td.optim.AdamW(model.parameters()))
for keys in td.randperm(len(data)).split(32):
    train(data[keys], cache.eigenpairs(keys))

generated = flow.sample(model, td.randn(16, *data.shape[1:]), steps=50, method="rk4")
