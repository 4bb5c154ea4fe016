from tests.ops.harness import Sample, X
from tests.ops.records.elementwise import unary

CASES = [unary("erfinv", -0.9, 0.9, more=[Sample(X(values=[-0.9999, 1e-9, 0.999]))])]
