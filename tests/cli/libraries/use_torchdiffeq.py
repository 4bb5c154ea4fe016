import torch
from seeded import initialized, losses, normal, report
from torchdiffeq import odeint, odeint_adjoint


class Field(torch.nn.Sequential):
    def forward(self, t, y):
        return super().forward(y) * t.cos()


start, times = normal(5, 2), torch.linspace(0, 1, 3)
for name, solve, method in ("direct", odeint, "rk4"), ("adjoint", odeint_adjoint, "dopri5"):
    field = initialized(Field(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)))

    def loss(field=field, solve=solve, method=method):
        return solve(field, start, times, method=method, rtol=1e-5, atol=1e-6).square().mean()

    report(name, losses(field, loss, lr=0.1))
