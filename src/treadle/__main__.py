"""`python -m treadle` is the `treadle` command."""

from treadle.cli.main import app

app(prog_name="treadle")
