"""Gathers that are fused into scatters and into an optimizer's pass."""

import pytest

import treadle as td


def test_a_step_on_a_large_table_with_messages_is_that_of_the_cpu(cuda):
    def trained(device):
        td.manual_seed(0)
        table = td.nn.Embedding(4200, 32).to(device)
        batch = td.randint(60, (40,)), td.randint(40, (90,)), td.randint(40, (90,)), td.randn(90, 1)

        def loss_of(nodes, source, target, weight):
            x = table(nodes)
            index = target[:, None].expand(-1, 32)
            return td.zeros_like(x).scatter_add(0, index, x[source] * weight).square().mean()

        step = td.capture_step(loss_of, td.optim.SGD(table.parameters(), lr=0.5), 1.0)
        norm = step(*(x.to(device) for x in batch)).grad_norm.item()
        return table.weight.detach().cpu(), norm

    (got, norm), (expected, expected_norm) = trained("cuda"), trained("cpu")
    td.testing.assert_close(got, expected)
    assert norm == pytest.approx(expected_norm, rel=1e-5)
